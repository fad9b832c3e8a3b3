"""Fits and predictions on Spark frames."""
