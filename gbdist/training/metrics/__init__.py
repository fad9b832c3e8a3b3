"""Metrics, each over the rows of all ranks."""
