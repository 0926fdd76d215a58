"""Starting the scenarios under the real torchrun, and reading what each rank left."""

import os
import pickle
import sys

from tests.runner.runs import ROOT

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
SCRIPT = ("-m", "tests.runner.distributed.scenarios")


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **more}


def outcome(folder, scenario, rank):
    return pickle.loads((folder / f"{scenario}-{rank}.pickle").read_bytes())
