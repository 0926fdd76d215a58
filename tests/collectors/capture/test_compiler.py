"""The compiler's cache and failures, and the threads of a compiled graph."""

import os

import pytest
import torch

from collectors.capture.executor import Executor
from collectors.capture.native import backend, library, operations
from tests.compilers import compiler_that

CPU = torch.device("cpu")


def doubling(**options):
    graphs = Executor("the work", CPU, "auto", "default", **options)
    work = graphs.capture(lambda x: x.tanh() * 2)
    return [work(torch.full((3,), 50.0))[0].item() for _ in range(9)], str(graphs)


@pytest.mark.parametrize("fault", ["is missing", "fails", "fails later", "has no cache"])
def test_a_compiler_that_does_not_work_is_one_warning(fault, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.devnull if fault == "has no cache" else str(tmp_path))
    monkeypatch.setenv("CXX", "g++" if fault == "has no cache" else compiler_that(fault, tmp_path))
    results, said = doubling(warn=(warned := []).append)
    assert results == [2] * 9
    assert ["compiling failed" in warning for warning in warned] == [True]
    assert "compiled" not in said


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "a block of zeros": lambda content: content[:4096] + bytes(4096) + content[8192:],
}


def test_a_damaged_library_in_the_cache_is_rebuilt_and_a_sound_one_is_not(tmp_path, monkeypatch):
    def compile_in(name):
        """Each cache has a new path, as a process never loads one path twice."""
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / name))
        return tmp_path / name / "onecopy"

    cache = compile_in("first")
    library.library()
    [sound] = cache.glob("*.so")
    for name, damage in {**DAMAGE, "sound": lambda content: content}.items():
        (cache := compile_in(name)).mkdir(parents=True)
        (file := cache / sound.name).write_bytes(damage(sound.read_bytes()))
        before = file.stat().st_ino
        assert library.library().addresses["product"]
        assert (file.read_bytes(), file.stat().st_ino == before) == (sound.read_bytes(), name == "sound")


def test_a_wrong_kernel_costs_speed_and_not_a_result(monkeypatch):
    monkeypatch.setitem(operations.LOWERINGS, "tanh", operations.LOWERINGS["relu"])
    results, said = doubling(warn=(warned := []).append)
    assert results == [2] * 9
    assert ["other values than an eager call" in warning for warning in warned] == [True]
    assert said.startswith("eager")


class Machine:
    """Takes 1 ms for a run on one thread, and on more, whatever `shared` is."""

    now = shared = 0.0

    def __call__(self, threads):
        self.now += 1e-3 if threads == 1 else self.shared

    def time_of(self, program, runs):
        began = self.now
        for _ in range(runs):
            program.run()
        return (self.now - began) / runs / 1e-3


def test_threads_rest_while_they_lose_time_and_come_back_when_they_gain(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(backend, "perf_counter", lambda: machine.now)
    program = backend._Program([machine], threads=2)
    for machine.shared, at_most in ((0.5e-3, 0.51), (100e-3, 1.1), (1.2e-3, 1.1), (0.5e-3, 0.6)):
        assert machine.time_of(program, 20_000) < at_most
