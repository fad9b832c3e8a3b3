"""Bin edges, and the columns that trees are grown on."""
