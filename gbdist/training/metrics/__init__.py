"""Metrics on eval sets, and early stopping."""
