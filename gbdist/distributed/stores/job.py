"""The store at the address that a job's environment gives."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from gbdist.distributed.stores.tcp import TCPStore

# A job has one port, so a process's groups must share one server.
_servers: dict[int, TCPStore] = {}
_holders: Counter[int] = Counter()
_lock = threading.Lock()
os.register_at_fork(after_in_child=_servers.clear)
os.register_at_fork(after_in_child=_holders.clear)


class JobStore(TCPStore):
    """Rank 0 serves it on ``serve_on`` for as long as any group made on it lasts."""

    def __init__(
        self, host: str, port: int, token: str | None, timeout: timedelta, serve_on: str | None
    ) -> None:
        super().__init__(host, port, token=token, timeout=timeout)
        self._serve_on = serve_on
        self._serving = serve_on is not None

    @contextmanager
    def _keep_alive(self) -> Iterator[None]:
        if self._serve_on is None:
            yield
            return
        with _lock:
            if self.port not in _servers:
                _servers[self.port] = TCPStore(
                    self._serve_on, self.port, is_server=True, token=self._token
                )
            _holders[self.port] += 1
            self._dial_host = _servers[self.port]._dial_host
        try:
            yield
        finally:
            with _lock:
                _holders[self.port] -= 1
                if not _holders[self.port]:
                    _servers.pop(self.port).close()

    def _expect_new_server(self) -> bool:
        # A quick rank can reach the server of the previous group just before rank 0 closes it.
        self._was_reached = False
        return True
