"""What survival needs of all ranks' rows together: risk sets, a baseline, and concordance."""
