"""Runs a command in a new network namespace that has only loopback, with telemetry off.

    python -m benchmarks.loopback COMMAND...

Spark and Ray listen on every interface, and Ray looks up the metadata addresses of clouds. So the
tests and benchmarks start them only in such a namespace.
"""

import os
import shlex
import shutil
import sys
from typing import NoReturn

_MARK = "GBDIST_LOOPBACK_ONLY"
_VARIABLES = {
    _MARK: "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # By default, any other work on the cores starves Ray's workers.
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def is_inside() -> bool:
    """Whether this process descends from a command made by `wrap`."""
    return _MARK in os.environ


def wrap(*command: object) -> list[str]:
    """The command, to be run in a namespace of its own, with the settings for Spark and Ray."""
    settings = [f"{name}={value}" for name, value in _VARIABLES.items()]
    return offline(_program("env"), *settings, *command)


def offline(*command: object) -> list[str]:
    """The command, to be run in a namespace of its own. Any user but root gets a user namespace."""
    unshare, ip, sh = map(_program, ("unshare", "ip", "sh"))
    user = ["--map-root-user"] if os.geteuid() else []
    script = f'{shlex.quote(ip)} link set lo up && exec "$@"'
    return [unshare, "--net", *user, sh, "-c", script, "sh", *map(str, command)]


def enter() -> None:
    """Run this program again from its start in a namespace, unless it is in one."""
    if not is_inside():
        _become(sys.executable, *sys.orig_argv[1:])


def _become(*command: str) -> NoReturn:
    wrapped = wrap(*command)
    os.execv(wrapped[0], wrapped)


def _program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if path is None:
        raise FileNotFoundError(f"No `{name}` program: install util-linux and iproute2.")
    return path


if __name__ == "__main__":
    _become(*sys.argv[1:])
