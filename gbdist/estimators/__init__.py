"""The scikit-learn contract."""

import gbdist.numerics.extension  # noqa: F401  First, since it explains a missing build.
from gbdist.estimators.classifier import GBDistClassifier
from gbdist.estimators.loading import load_model
from gbdist.estimators.ranker import GBDistRanker
from gbdist.estimators.regressor import GBDistRegressor
from gbdist.estimators.survival import GBDistSurvival

__all__ = ["GBDistClassifier", "GBDistRanker", "GBDistRegressor", "GBDistSurvival", "load_model"]
