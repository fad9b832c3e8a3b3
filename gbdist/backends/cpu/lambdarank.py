"""LambdaRank's derivatives on the CPU."""

from typing import Any

from gbdist.backends.protocol import Floats, ObjectiveBuffers, Queries
from gbdist.numerics.extension import native


class CpuLambdaRank:
    def __init__(self, pool: Any, buffers: ObjectiveBuffers, queries: Queries) -> None:
        self._pool = pool
        self._buffers = buffers
        self._queries = queries

    def shared_scores(self) -> Floats:
        return self._buffers.scores[0, self._queries.shared_rows]

    def supply(self, foreign_scores: Floats) -> None:
        queries, (scores, *derivatives) = self._queries, self._buffers
        tables = queries.starts, queries.members, queries.gains, queries.discounts, queries.depth
        settings = queries.order_noise, queries.noise_key, queries.hessian_factor
        native.rank_queries(self._pool, *tables, *settings, scores, foreign_scores, *derivatives)
