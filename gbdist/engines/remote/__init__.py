"""What the engines share whose workers are on a cluster: Dask, Spark and Ray."""
