"""The caller's handle on one worker process."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from gbdist.distributed.environment import INDEPENDENT
from gbdist.engines.failures import Failure
from gbdist.engines.processes.main import WorkerSpec
from gbdist.engines.protocol import Answer, Message
from gbdist.gpu import features

# A new interpreter rather than multiprocessing: a fork is unsafe beside threads and CUDA, and
# "spawn" imports the caller's script again, which a notebook lacks and a script may not guard.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from gbdist.engines.processes.main import main; main(*map(int, sys.argv[1:3]))"
)
# Seconds to wait for a killed process, which a driver or a file system can hold in the kernel.
_REAP_SECONDS = 5.0
# A longer gap between two checks means that the caller was suspended too, and is not counted.
_LONGEST_GAP = 0.25


class WorkerProcess:
    """Talks to its process over a socket pair that nobody else can reach."""

    def __init__(self, rank: int, memory: int, n_threads: int) -> None:
        """Start a process that inherits the descriptor `memory`, and waits for its spec."""
        self._rank = rank
        self._reader: threading.Thread | None = None
        self._is_stopped, self._stopped_for, self._checked_at = False, 0.0, time.monotonic()
        self._socket, theirs = socket.socketpair()
        paths = [path for path in sys.path if isinstance(path, str)]
        variables = {
            "OMP_NUM_THREADS": str(n_threads),  # Or NumPy would start a thread for every core.
            "GBDIST_DISABLE": ",".join(features.disabled()),
            INDEPENDENT: "1",
        }
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid())]
            try:
                # Connection needs blocking sockets, whatever socket.setdefaulttimeout says.
                self._socket.setblocking(True)
                theirs.setblocking(True)
                self._process = subprocess.Popen(
                    [*command, *paths],
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), memory),
                    env={**os.environ, **variables},
                    process_group=0,  # Ctrl-C is for the caller, who then ends the workers.
                )
            except BaseException:
                self._socket.close()
                raise

    def run(self, spec: WorkerSpec, receive: Callable[[Message], None]) -> None:
        """Send the spec and read the replies on a thread, which a frozen worker may block."""
        connection = Connection(os.dup(self._socket.fileno()))

        def read() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            try:
                with connection, suppress(EOFError, OSError):  # `cause_of_loss` will say why.
                    connection.send(spec)
                    while True:
                        receive(pickle.loads(connection.recv_bytes()))
            except Exception as error:
                receive(Failure(self._rank, error))

        self._reader = threading.Thread(target=read, name="gbdist-process-reader", daemon=True)
        self._reader.start()

    def answer(self, answer: Answer) -> None:
        """One byte, which the worker is waiting for, so this can't block."""
        with suppress(OSError):  # `cause_of_loss` will say why.
            self._socket.send(bytes([answer]), socket.MSG_NOSIGNAL)

    def cause_of_loss(self, freeze_timeout: float) -> str | None:
        """None while the process runs. If it has ended, its messages have all been received."""
        pid, status = self._process.pid, self._process.poll()
        if status is None:
            if self._seconds_stopped() > freeze_timeout:
                return f"is frozen: it has been stopped for {freeze_timeout:g} s"
            return None
        self._drain()
        if status >= 0:
            return f"has died: process {pid} exited with status {status}"
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"has died: process {pid} was killed by {name}{hint}"

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))

    def kill(self) -> None:
        """End the process, and those that its callbacks started. Does not wait."""
        if self._process.returncode is None:  # Until it is reaped, no other process has its id.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._drain()
        self._socket.close()
        self.wait(_REAP_SECONDS)

    def _drain(self) -> None:
        """Let the reader reach the end, even if a child of the worker holds the socket open."""
        self._socket.shutdown(socket.SHUT_RDWR)
        if self._reader is not None and self._reader.is_alive():
            self._reader.join(_REAP_SECONDS)

    def _seconds_stopped(self) -> float:
        with suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WCONTINUED | os.WNOHANG
            if change := os.waitid(os.P_PID, self._process.pid, flags):
                self._is_stopped = change.si_code == os.CLD_STOPPED
        before, self._checked_at = self._checked_at, time.monotonic()
        gap = min(self._checked_at - before, _LONGEST_GAP)
        self._stopped_for = self._stopped_for + gap if self._is_stopped else 0
        return self._stopped_for
