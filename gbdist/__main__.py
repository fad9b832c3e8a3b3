"""The command line: ``python -m gbdist doctor``."""

import argparse
import contextlib
import sys

from gbdist import doctor
from gbdist.doctor.report import STAGE_TIMEOUT


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gbdist")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "check this machine, and say what to fix"
    check = commands.add_parser("doctor", help=summary, description=summary)
    check.add_argument(
        "--job",
        choices=["tcp", "nccl", "mpi"],
        help="under torchrun, mpirun or srun: time an all-reduce across the job on this backend",
    )
    check.add_argument(
        "--timeout",
        type=_seconds,
        default=STAGE_TIMEOUT,
        help="seconds after which a stage of a GPU check counts as stalled (default: %(default)g)",
    )
    arguments = parser.parse_args()
    return doctor.run(arguments.job, arguments.timeout)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be over 0 and at most 3600 seconds; got {text!r}")


if __name__ == "__main__":
    sys.exit(main())
