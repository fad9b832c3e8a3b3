"""Fitted models in the formats of other tools: ONNX, XGBoost and shap."""

from gbdist.export._onnx import to_onnx
from gbdist.export._shap import to_shap
from gbdist.export._xgboost import to_xgboost

__all__ = ["to_onnx", "to_shap", "to_xgboost"]
