"""The scikit-learn contract."""

from gbdist.estimators.classifier import GBDistClassifier
from gbdist.estimators.loading import load_model
from gbdist.estimators.ranker import GBDistRanker
from gbdist.estimators.regressor import GBDistRegressor
from gbdist.estimators.survival import GBDistSurvival

__all__ = ["GBDistClassifier", "GBDistRanker", "GBDistRegressor", "GBDistSurvival", "load_model"]
