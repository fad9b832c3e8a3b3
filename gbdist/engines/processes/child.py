"""The launcher's handle on one worker process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from gbdist.distributed.environment import INDEPENDENT
from gbdist.engines.processes.channel import Channel

# A new interpreter rather than multiprocessing: a fork is unsafe beside threads and CUDA, and
# "spawn" imports the caller's script again, which a notebook lacks and a script may not guard.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from gbdist.engines.processes.worker import main; main(*map(int, sys.argv[1:3]))"
)
# Seconds to wait for a killed process, which a driver or a file system can hold in the kernel.
_REAP = 5.0


class Child:
    def __init__(self, memory: int, n_threads: int) -> None:
        """Start a worker that inherits the descriptor `memory`, and waits for orders."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.channel = Channel(ours)
        paths = [path for path in sys.path if isinstance(path, str)]
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid())]
            try:
                self._process = subprocess.Popen(
                    [*command, *paths],
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), memory),
                    # Or NumPy would start a thread for every core in every worker.
                    env={**os.environ, "OMP_NUM_THREADS": str(n_threads), INDEPENDENT: "1"},
                    process_group=0,  # Ctrl-C is for the caller, who then ends the workers.
                )
            except BaseException:
                ours.close()
                raise
        self._is_stopped = False

    def cause_of_death(self) -> str | None:
        """None while the process lives."""
        status = self._process.poll()
        if status is None:
            return None
        if status >= 0:
            return f"has died: process {self._process.pid} exited with status {status}"
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"has died: process {self._process.pid} was killed by {name}{hint}"

    def is_stopped(self) -> bool:
        with suppress(ChildProcessError):
            change = os.waitid(
                os.P_PID, self._process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG
            )
            if change is not None:
                self._is_stopped = change.si_code == os.CLD_STOPPED
        return self._is_stopped

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))

    def kill(self) -> None:
        """End the process, and those that its callbacks started. Does not wait."""
        if self._process.returncode is None:  # Until it is reaped, its number is nobody else's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self.channel.sock.close()
        self.wait(_REAP)
