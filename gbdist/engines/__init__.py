"""Runs a worker for each rank of a fit: here, on threads, in processes, or on a cluster."""

from gbdist.engines.cores import thread_count
from gbdist.engines.dispatch import fit, map_rows
from gbdist.engines.lazy import is_lazy
from gbdist.engines.placement import prediction_device

__all__ = ["fit", "is_lazy", "map_rows", "prediction_device", "thread_count"]
