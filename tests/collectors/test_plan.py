"""What a collector chooses, as a table. No worker starts, and no device need exist."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from collectors.options import Options
from collectors.plan import CollectorSpec, Planner

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
ASYNCHRONOUS = ("snapshot", "shared", "copy")
KINDS = {  # the spec, workers, in_process and maps_slots
    "single": (CollectorSpec("single", ("shared", "snapshot", "copy")), 1, True, False),
    "sync": (CollectorSpec("sync", ("shared", "snapshot", "central", "copy")), 3, False, True),
    "async": (CollectorSpec("async", ASYNCHRONOUS, 2, together=False), 3, False, True),
    "ahead": (CollectorSpec("ahead", ASYNCHRONOUS, 2), 3, False, True),
    "ray": (CollectorSpec("ray", ("snapshot",), 2, together=False), 3, False, False),
}
HOST_REPLAY, GPU_REPLAY = SimpleNamespace(device=None), SimpleNamespace(device=GPU)


def planner(kind, graph_module=False, **options):
    spec, *facts = KINDS[kind]
    return Planner(spec, Options(frames_per_batch=12, **options), *facts, graph_module)


def plan(kind, env=None, policy=CPU, storing=None, has_policy=True, **options):
    return asdict(planner(kind, **options).plan(env, [policy], storing, has_policy))


@pytest.mark.parametrize(
    ("kind", "given", "strategy"),
    [
        ("single", {}, "shared"),
        ("single", {"policy": GPU}, "shared"),
        ("single", {"overlap": True}, "snapshot"),
        ("single", {"policy_factory": list}, "shared"),
        ("sync", {}, "shared"),
        ("sync", {"policy": GPU}, "central"),
        ("sync", {"policy": GPU, "weights": "copy"}, "copy"),
        ("sync", {"policy": GPU, "env": GPU}, "shared"),
        ("sync", {"policy": GPU, "policy_factory": list}, "snapshot"),
        ("sync", {"graph_module": True}, "central"),
        ("sync", {"overlap": True}, "snapshot"),
        ("async", {"policy": GPU}, "snapshot"),
        ("ray", {"policy": GPU}, "snapshot"),
    ],
)
def test_the_weight_strategy(kind, given, strategy):
    assert plan(kind, **given)["strategy"] == strategy


@pytest.mark.parametrize(
    ("kind", "given", "workers_build"),
    [
        ("single", {}, False),
        ("single", {"weights": "snapshot"}, True),
        ("single", {"overlap": True}, True),
        ("sync", {}, True),
        ("sync", {"weights": "central"}, False),
    ],
)
def test_a_factory_is_called_where_its_policy_is_to_act(kind, given, workers_build):
    assert planner(kind, policy_factory=list, **given).workers_build == workers_build
    assert not planner(kind, **given).workers_build


@pytest.mark.parametrize(
    ("kind", "given", "delayed", "exact", "backlog", "in_flight"),
    [
        ("single", {}, False, False, 0, 1),
        ("single", {"overlap": True}, True, False, 0, 1),
        ("sync", {}, False, False, 0, 1),
        ("sync", {"overlap": True}, False, True, 1, 2),
        ("sync", {"overlap": True, "policy": GPU}, True, False, 0, 1),
        ("async", {}, False, False, 2, 7),
        ("ahead", {}, False, False, 2, 3),
    ],
)
def test_how_far_it_works_ahead(kind, given, delayed, exact, backlog, in_flight):
    wanted = {"delayed": delayed, "exact": exact, "backlog": backlog, "in_flight": in_flight}
    assert plan(kind, **given).items() >= wanted.items()


@pytest.mark.parametrize(
    ("kind", "given", "pool", "workers_fill_replay"),
    [
        ("single", {}, "private", True),
        ("single", {"env": CPU}, "private", True),
        ("single", {"env": GPU}, "device", True),
        ("single", {"env": GPU, "replay_buffer": HOST_REPLAY}, "private", True),
        ("single", {"env": GPU, "replay_buffer": GPU_REPLAY}, "device", False),
        ("sync", {"env": GPU}, "shared", False),
        ("sync", {"overlap": True}, "shared", False),
        ("async", {}, "shared", True),
        ("ray", {}, "private", False),
    ],
)
def test_where_batches_are_and_who_fills_replay(kind, given, pool, workers_fill_replay):
    assert plan(kind, **given).items() >= {"pool": pool, "workers_fill_replay": workers_fill_replay}.items()


@pytest.mark.parametrize(
    ("kind", "given", "frames"),
    [
        ("single", {}, "private"),
        ("sync", {}, "private"),
        ("sync", {"weights": "snapshot"}, "shared"),
        ("async", {}, "shared"),
        ("ray", {}, None),
        ("single", {"env": GPU}, None),
        ("single", {"policy": CPU}, None),
        ("single", {"storing": None}, None),
        ("single", {"has_policy": False}, None),
        ("single", {"init_random_frames": 1}, None),
        ("single", {"replay_buffer": HOST_REPLAY}, None),
    ],
)
def test_observations_stay_on_the_gpu_only_where_acting_has_sent_them_all_there(kind, given, frames):
    assert plan(kind, **{"policy": GPU, "storing": GPU, **given})["frames"] == frames


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("async", {"overlap": True}, "collects ahead already"),
        ("sync", {"overlap": True, "weights": "shared"}, "weights=shared cannot overlap"),
        ("sync", {"overlap": True, "graph_module": True}, "so overlap needs policy_factory"),
        ("async", {"graph_module": True}, "so async needs policy_factory"),
        (
            "sync",
            {"graph_module": True, "weights": "copy"},
            "sync with a CudaGraphModule; use auto, central$",
        ),
        (
            "sync",
            {"policy_factory": list, "weights": "shared"},
            "sync with policy_factory; use auto, snapshot",
        ),
        ("sync", {"weights": "central", "env": CPU}, "every step through the host"),
        ("sync", {"env": GPU, "replay_buffer": GPU_REPLAY}, "DeviceReplay on cuda:0 needs Collector"),
        ("single", {"replay_buffer": GPU_REPLAY}, "an env whose tensors are there"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(kind, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(kind, **given)
