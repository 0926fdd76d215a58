"""Breaks runs with a seeded fault at a seeded moment, under each collector, and checks what is left."""

import argparse
import ctypes
import os
import subprocess
import sys

from scripts.chaos.cases import Case
from tests.loopback import stay_on_loopback

PR_SET_CHILD_SUBREAPER = 36
OWN_MOUNTS = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs chaos /dev/shm && exec "$@"', "sh")


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.chaos", description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to run")
    parser.add_argument(
        "--soak", type=int, metavar="KILLS", help="instead, kill this many workers of one run"
    )
    parser.add_argument("--collector", default="multiasync", help="for --soak")
    parser.add_argument("--weights", default="auto", help="for --soak")
    args = parser.parse_args()
    # With mounts of its own it can have a small disk, and a /dev/shm that nobody else writes to.
    can_mount = "CHAOS_OWN_MOUNTS" in os.environ
    if not can_mount and not subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        os.execvpe("unshare", [*OWN_MOUNTS, *sys.orig_argv], os.environ | {"CHAOS_OWN_MOUNTS": "1"})
    stay_on_loopback()
    from scripts.chaos.soak import soak
    from scripts.chaos.trial import passes

    if args.soak:
        print("; ".join(problems := soak(args.soak, args.collector, args.weights, args.seed)) or "ok")
        return bool(problems)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become this process's children
    cases = [
        Case.pick(args.seed, number) for number in args.only or range(args.first, args.first + args.cases)
    ]
    possible = [case for case in cases if can_mount or not case.fault.startswith("disk")]
    if len(possible) < len(cases):
        print(f"{len(cases) - len(possible)} cases with a full disk are left out, as they need to mount one")
    passed = sum(map(passes, possible))
    print(f"{passed} of {len(possible)} passed")
    return passed < len(possible)


if __name__ == "__main__":
    sys.exit(main())
