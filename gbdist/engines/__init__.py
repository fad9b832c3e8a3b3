"""Runs a worker for each rank of a fit: here, on threads, in processes or on Dask."""

from gbdist.engines.cores import thread_count
from gbdist.engines.entry import fit
from gbdist.engines.lazy import is_lazy, map_rows
from gbdist.engines.placement import prediction_device

__all__ = ["fit", "is_lazy", "map_rows", "prediction_device", "thread_count"]
