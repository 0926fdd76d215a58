import multiprocessing

import pytest

from collectors import start_worker_server


@pytest.fixture(autouse=True)
def quick_env_processes():
    """Importing TorchRL makes `spawn` the default, under which each env's process imports torch anew."""
    before = multiprocessing.get_start_method(allow_none=True)
    start_worker_server()
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
