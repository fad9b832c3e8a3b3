"""Runs a rank on each Dask worker that holds rows. Nothing else in gbdist imports Dask."""
