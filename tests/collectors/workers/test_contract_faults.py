"""What every collector with workers promises when one fails."""

import os
import signal

import pytest

from collectors import WorkerError
from tests.collectors.checks import assert_whole_transitions, rows_by_env, still_running, values, wait_until
from tests.collectors.conftest import only
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter, Faulty

with_workers = only("multisync-shared", "multisync-central", "multiasync-snapshot", "ray")
HANG = pytest.param("hang", marks=pytest.mark.slow)  # it waits out the timeout
SIGNS = {
    "raise": r"(?s)worker 1 raised KeyError.*in step.*the fifth step broke",
    "exit": r"worker 1 \(pid \d+\) exited with code 7|worker 1, a Ray actor, was lost",
    "hang": r"worker 1 \(pid \d+\) made no progress for \d+\.\d s, and the timeout is 2 s",
}


@with_workers
@pytest.mark.parametrize("fault", ["raise", "exit", HANG])
def test_a_failing_env_gives_a_worker_error_with_the_cause(setup, fault):
    collector = setup([Counter, lambda: Faulty(fault)], echo, timeout=2 if fault == "hang" else 100)
    with pytest.raises(WorkerError, match=SIGNS[fault]) as caught:
        list(collector)
    assert caught.value.worker == 1
    if setup.kind.startswith("multi"):
        assert not still_running(collector.worker_pids)


@only("single-shared")
def test_in_one_process_the_envs_own_exception_arrives(setup):
    with pytest.raises(KeyError, match="the fifth step broke"):
        next(setup(lambda: Faulty("raise"), echo))


@only("multisync-shared", "multisync-central", "multioverlap", "multiasync-snapshot")
def test_a_killed_worker_is_named(setup):
    collector = setup(Counter, echo)
    next(collector)
    os.kill(collector.worker_pids[1], signal.SIGKILL)
    with pytest.raises(
        WorkerError, match=rf"worker 1 \(pid {collector.worker_pids[1]}\) was killed by signal 9"
    ):
        list(collector)


@only("multisync-shared", "multiasync-snapshot", "raysync")
@pytest.mark.slow
def test_slow_steps_and_a_slow_consumer_are_no_hang(setup):
    collector = setup(lambda: Counter(delay=0.1), echo, steps=25, timeout=2)
    assert_whole_transitions(next(collector), 3)


@only("multi", "ray")
@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_a_replacement_carries_on_with_whole_data_new_ids_and_the_latest_settings(setup, tmp_path):
    policy = Constant(1)
    envs = [lambda: Counter(1000), lambda: Faulty("exit", tmp_path / "once", length=1000)]
    # Ray sends answers in the background, so the fatal batch is not ordered until the first has arrived.
    backlog = {"max_backlog": 1} if setup.kind == "rayasync" else {}
    collector = setup(envs, policy, steps=3, max_restarts=1, **backlog)
    pids = collector.worker_pids
    collector.set_attr("pay", 5.0)
    policy.set(7)
    collector.update_policy_weights_()
    rows = rows_by_env(setup.rounds(collector, 4), 2)
    assert values(rows[0], "observation")[:12] == list(range(1, 13))
    assert values(rows[1], "observation")[:12] == [1, 2, 3, *range(1, 10)]
    assert values(rows[1], "is_init")[:5] == [True, False, False, True, False]
    assert len(set(values(rows[1], "collector", "traj_ids"))) == 2
    assert set(values(rows[1], "action")) == {7}
    assert set(values(rows[1], "next", "reward")) == {5}
    assert collector.stats()["worker_restarts"] == 1
    assert [new == old for new, old in zip(collector.worker_pids, pids, strict=True)] == [True, False]


@only("multisync-shared", "multisync-central", "multiasync-snapshot")
@pytest.mark.parametrize("fault", ["raise", HANG])
def test_a_worker_that_raises_or_hangs_is_replaced_with_a_warning(setup, fault, tmp_path):
    timeout = 2 if fault == "hang" else 100
    collector = setup(
        [Counter, lambda: Faulty(fault, tmp_path / "once")], echo, max_restarts=3, timeout=timeout
    )
    with pytest.warns(UserWarning, match="replacing a worker"):
        batches = setup.rounds(collector, 2)
    for batch in batches:
        assert_whole_transitions(batch, 3)


@only("multisync-shared", "multiasync-snapshot")
@pytest.mark.filterwarnings("ignore:replacing a worker")
def test_the_failure_after_the_last_restart_is_raised(setup):
    collector = setup([Counter, lambda: Faulty("raise")], echo, max_restarts=2)
    with pytest.raises(WorkerError, match="max_restarts=2"):
        list(collector)
    assert collector.stats()["worker_restarts"] == 2


@only("multisync-shared", "raysync")
def test_an_env_that_cannot_be_built_brings_its_traceback(setup):
    with pytest.raises(WorkerError, match=r"(?s)ZeroDivisionError.*<lambda>"):
        setup(lambda: 1 / 0, echo, max_restarts=5)


@only("multiasync", "rayasync")
def test_production_goes_on_without_the_consumer_and_levels_off_at_the_backlog(setup, tmp_path):
    class Logged(Counter):
        def step(self, action):
            with (tmp_path / "steps").open("a") as file:
                file.write(".")
            return super().step(action)

    collector = setup(Logged, echo, steps=10, max_backlog=3)
    next(collector)
    delivered_and_backlog = 10 + 2 * 3 * 10
    assert wait_until(lambda: len((tmp_path / "steps").read_text()) >= delivered_and_backlog)
    assert sum(collector.call("steps")) == delivered_and_backlog


@only("multiasync-snapshot", "rayasync")
def test_a_fast_worker_does_not_wait_for_a_slow_one(setup):
    collector = setup([Counter, lambda: Counter(delay=1.0)], echo, steps=60)
    assert {int(next(collector)["collector", "traj_ids"][0, 0]) % 2 for _ in range(10)} == {0}
