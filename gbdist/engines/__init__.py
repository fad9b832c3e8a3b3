"""Runs a worker for each rank of a fit: here, on threads, in processes or on Dask."""

from gbdist.engines.cores import thread_count
from gbdist.engines.entry import fit
from gbdist.engines.lazy import is_lazy, map_rows
from gbdist.engines.placement import prediction_device
from gbdist.engines.settings import Settings

__all__ = ["Settings", "fit", "is_lazy", "map_rows", "prediction_device", "thread_count"]
