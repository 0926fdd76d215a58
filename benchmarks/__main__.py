"""`python -m benchmarks [NAME ...]` runs benchmarks and prints their results."""

import importlib
import sys

import torch

from tests.loopback import stay_on_loopback

if __name__ == "__main__":
    stay_on_loopback()
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(result, flush=True)
