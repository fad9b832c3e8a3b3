"""NDCG on a GPU. Only the scores of queries that span ranks leave it."""

import numpy as np

from gbdist.backends.cuda.lambdarank import RankedQueries
from gbdist.backends.cuda.launching import launch_over, load_kernels
from gbdist.backends.protocol import Floats, Integers, Queries
from gbdist.backends.records import EXACT_LIMBS
from gbdist.gpu import DeviceArray, Stream


class CudaNdcgSum(RankedQueries):
    def __init__(
        self, stream: Stream, scores: DeviceArray, queries: Queries, weights: Floats
    ) -> None:
        super().__init__(stream, scores, queries)
        self._kernels |= load_kernels(stream, "metrics", "sum_ndcg")
        self._weights = stream.to_device(weights)
        self._limbs = stream.device.empty(EXACT_LIMBS, np.int64)

    def limbs(self, foreign_scores: Floats) -> Integers:
        stream, n_queries = self._stream, len(self._weights)
        self._order(foreign_scores)
        stream.memset(self._limbs)
        names = ("starts", "ranked_scores", "ranked_gains", "discounts")
        given = *(self._ranking.targets[name] for name in names), self._weights, np.int64(n_queries)
        launch_over(stream, self._kernels["sum_ndcg"], n_queries, *given, self._limbs)
        return stream.download(self._limbs)
