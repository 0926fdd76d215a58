import pytest

from runner.cli.local.machine import ANY_GPU, Demand, Gpu
from runner.cli.local.scheduler import Ending, Scheduler, Slot
from runner.config.launch import Launch

GB = 1e9
PLENTY = 1000 * GB


def scheduler_with(demands, cores=16, limit=None, gpus=0, mps=False):
    scheduler = Scheduler(cores, limit)
    scheduler.gpus = [Gpu(f"GPU-{index}", 80 * GB) for index in range(gpus)]
    scheduler.mps_clients = 48 if mps else None
    scheduler.waiting = [Slot("one kind", demand) for demand in demands]
    return scheduler


def fill(scheduler, free=PLENTY, now=0):
    return list(iter(lambda: scheduler.start_next(free, now), None))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("device=cpu", Demand(1, 1, None)),
        ("threads=4", Demand(4, 1, ANY_GPU)),
        ("device=cuda:1 collector=multisync collector.num_workers=4", Demand(4, 5, 1)),
        ("device=cpu collector=multiasync collector.num_workers=4 threads=2", Demand(6, 5, None)),
        ("device=cpu collector=multisync collector.overlap=true policy_device=cuda", Demand(3, 3, ANY_GPU)),
        ("device=cpu env.backend=async collector.num_envs=8", Demand(8, 1, None)),
        ("collector=ray collector.address=auto +collector.resources.GPU=1", Demand(1, 1, 0)),
        ("seed=-1", Demand()),
    ],
)
def test_a_job_asks_for_its_workers_threads_and_gpu(overrides, expected):
    assert Demand.of(Launch.compose(overrides.split(), 0, None, None, None).config) == expected


@pytest.mark.parametrize(
    ("demand", "machine", "at_once"),
    [
        (Demand(), {}, 16),
        (Demand(5, 5), {}, 3),
        (Demand(64), {}, 1),
        (Demand(5, 5), {"limit": 7}, 7),
        (Demand(gpu=ANY_GPU), {}, 16),  # device=auto, on a machine without one
        (Demand(gpu=ANY_GPU), {"gpus": 1, "mps": True}, 16),
        (Demand(gpu=ANY_GPU), {"gpus": 1, "mps": True, "cores": 128}, 48),
        (Demand(2, 3, ANY_GPU), {"gpus": 1, "mps": True, "cores": 128}, 16),
        (Demand(gpu=ANY_GPU), {"gpus": 3}, 6),
        (Demand(gpu=1), {"gpus": 3}, 2),
        (Demand(gpu=ANY_GPU), {"gpus": 1, "limit": 8}, 8),
    ],
)
def test_as_many_jobs_run_as_the_cores_and_gpus_hold(demand, machine, at_once):
    scheduler = scheduler_with([demand] * 100, **machine)
    assert scheduler.at_once(demand, PLENTY) == len(fill(scheduler)) == at_once


def test_jobs_are_spread_over_the_gpus_and_a_new_one_goes_where_one_has_ended():
    scheduler = scheduler_with([Demand(gpu=ANY_GPU)] * 9, cores=6, gpus=3, mps=True)
    started = fill(scheduler)
    assert [slot.gpu for slot in started] == [0, 1, 2, 0, 1, 2]
    scheduler.ended(started[1], Ending.OWN, 0)
    assert [slot.gpu for slot in fill(scheduler)] == [1]


def test_replay_that_is_still_empty_counts_and_the_youngest_jobs_make_room():
    scheduler = scheduler_with([Demand()] * 6)
    started = fill(scheduler, free=20 * GB)
    for slot in started:
        slot.bytes_to_come = 7 * GB
        scheduler.needs_bytes(slot, 7.3 * GB)
    while excess := scheduler.one_too_many(20 * GB):
        assert scheduler.ended(excess[0], Ending.WITHDRAWN, 0)
    assert (scheduler.running, fill(scheduler, 20 * GB)) == (started[:2], [])
    scheduler.ended(started[0], Ending.OWN, 0)
    assert fill(scheduler, 20 * GB) == [started[2]]


@pytest.mark.parametrize("ending", [Ending.MEMORY, Ending.GPU_MEMORY])
def test_a_job_fails_for_memory_only_once_it_has_run_alone(ending):
    scheduler = scheduler_with([Demand(gpu=ANY_GPU)] * 8, gpus=2, mps=True)
    greedy, attempts = scheduler.waiting[1], 0
    while scheduler.waiting or scheduler.running:
        fill(scheduler)
        if greedy not in scheduler.running:
            scheduler.ended(scheduler.running[0], Ending.OWN, 0)
            continue
        alone, attempts = (scheduler.running, greedy.gpu) == ([greedy], 0), attempts + 1
        assert scheduler.ended(greedy, ending, 0) != alone
    assert (alone, attempts) == (True, 3)


def test_after_a_gpu_fault_all_resume_once_all_have_ended_and_in_the_end_only_the_cause_fails():
    scheduler = scheduler_with([Demand(gpu=ANY_GPU)] * 3, gpus=1, mps=True)
    for _ in range(2):
        *others, last = fill(scheduler)
        assert all(scheduler.ended(slot, Ending.GPU_FAULT, 0) for slot in others)
        assert fill(scheduler, now=1) == []
        assert scheduler.ended(last, Ending.GPU_FAULT, 1)
    cause, *others = fill(scheduler, now=2)
    assert all(slot.avoids_mps for slot in (cause, *others))
    assert (scheduler.ended(cause, Ending.GPU_FAULT, 3), scheduler.running) == (False, others)


def test_without_mps_a_gpu_fault_is_the_jobs_own():
    scheduler = scheduler_with([Demand(gpu=ANY_GPU)] * 2, gpus=1)
    assert not scheduler.ended(fill(scheduler)[0], Ending.GPU_FAULT, 0)
