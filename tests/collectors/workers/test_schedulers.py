"""Collecting ahead of the learner: with `overlap`, and asynchronously from all workers."""

import collections
import os
import signal
from functools import partial

import pytest
import torch

from collectors import Collector, MultiAsyncCollector, MultiSyncCollector, RayCollector
from collectors.replay import ReplayBuffer
from tests.collectors.checks import assert_counts, rows_by_env, values, wait_until
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter, Faulty
from tests.runner.counting import Waits

SIZES = {"num_envs": 2, "frames_per_batch": 8}
OVERLAPPING = {
    "single": (Collector, {}),
    "single-graphs": (Collector, {"cudagraph_policy": "check"}),
    "snapshot": (MultiSyncCollector, {}),
    "snapshot-graphs": (MultiSyncCollector, {"cudagraph_policy": "check"}),
    "copy": (MultiSyncCollector, {"weights": "copy"}),
    "central": (MultiSyncCollector, {"weights": "central"}),
    "ray": (RayCollector, {}),
}


@pytest.fixture(params=[pytest.param(x, marks=pytest.mark.slow) if x == "ray" else x for x in OVERLAPPING])
def overlapping(request):
    kind, own = OVERLAPPING[request.param]
    if kind is RayCollector:
        request.getfixturevalue("recycled_actors")
    return lambda env, policy, **options: kind(env, policy, overlap=True, **SIZES, **own, **options)


def learn(collector, policy, batches):
    """Each batch's distinct actions and versions. Version n acts with n, and nothing in between ever does."""
    seen = []
    for _ in range(batches):
        batch = next(collector)
        policy.set(-1)
        policy.set(collector.stats()["policy_version"] + 1)
        collector.update_policy_weights_()
        acted = batch["action"].cpu().unique().tolist()
        assert batch["collector", "policy_version"].cpu().unique().tolist() == acted
        seen += acted
    return seen


def test_overlap_lags_by_exactly_one_update_and_by_none_after_a_new_start(overlapping):
    policy = Constant(0)
    with overlapping(lambda: Counter(delay=0.002), policy) as collector:
        assert learn(collector, policy, 6) == [0, 0, 1, 2, 3, 4]
        collector.reset()
        assert learn(collector, policy, 3) == [6, 6, 7]
        collector.load_state_dict(collector.state_dict())
        assert learn(collector, policy, 3) == [9, 9, 10]
        with collector.envs_closed():
            assert collector.stats()["policy_version"] == 12
        collector.set_attr("pay", 2.0)
        assert learn(collector, policy, 2) == [11, 12]
        assert (next(collector)["next", "reward"] == 2).all()


@pytest.mark.parametrize(("kind", "weights"), [(Collector, "snapshot"), (MultiSyncCollector, "central")])
@pytest.mark.parametrize("acts_on_cpu", [False, True])
def test_overlap_has_the_same_lag_for_a_learner_on_another_device(kind, weights, acts_on_cpu, second_device):
    policy, where = Constant(0).to(second_device), {"policy_device": "cpu"} if acts_on_cpu else {}
    with kind(Counter, policy, overlap=True, **SIZES, **where) as collector:
        assert collector.weights == ("snapshot" if acts_on_cpu else weights)
        assert learn(collector, policy, 5) == [0, 0, 1, 2, 3]
        with Waits() as watch:
            watch.counts = collections.Counter()
            collector.update_policy_weights_()
        # Publishing may wait for the update only where workers collect meanwhile with no help.
        assert watch.counts["waits"] == (kind is MultiSyncCollector and acts_on_cpu)


def test_a_worker_that_starts_late_or_is_replaced_uses_the_weights_that_its_batch_was_ordered_with():
    policy = Constant(0)
    with MultiSyncCollector(
        lambda: Counter(delay=0.05), policy, overlap=True, max_restarts=1, **SIZES
    ) as collector:
        seen = learn(collector, policy, 2)
        os.kill(collector.worker_pids[1], signal.SIGKILL)
        with pytest.warns(UserWarning, match="replacing a worker"):
            seen += learn(collector, policy, 3)
    assert seen == [0, 0, 1, 2, 3]


def test_replay_holds_only_what_has_been_delivered_and_random_batches_are_counted_exactly(overlapping):
    replay = ReplayBuffer(100)
    options = {"replay_buffer": replay, "init_random_frames": 16, "total_frames": 32}
    with overlapping(Counter, Constant(7), **options) as collector:
        for number, batch in enumerate(collector, start=1):
            collector.call("steps")  # waits for the batch that is under way
            assert len(replay) == 8 * number
            assert bool((batch["action"] == 7).all()) == (number > 2)
        assert collector.call("steps") == [16, 16]


@pytest.mark.parametrize("overlap", [False, True])
def test_what_replay_gives_does_not_depend_on_which_worker_finishes_first(overlap):
    samples = []
    for delays in ((0, 0.02), (0.02, 0)):
        envs = [partial(Counter, length, delay=delay) for length, delay in zip((2, 3), delays, strict=True)]
        replay = ReplayBuffer(100, seed=0)
        with MultiSyncCollector(envs, echo, replay_buffer=replay, overlap=overlap, **SIZES) as collector:
            next(collector)
            samples.append(replay.sample(50)["observation"])
    assert torch.equal(*samples)


@pytest.mark.parametrize(
    ("options", "ahead"),
    [({"overlap": True}, 1), *[({"batch_from": "all_workers", "max_backlog": n}, n) for n in (0, 3)]],
)
def test_workers_go_on_without_the_caller_and_then_wait(options, ahead, tmp_path):
    class Logged(Counter):
        def step(self, action):
            with (tmp_path / "steps").open("a") as file:
                file.write(".")
            return super().step(action)

    kind = MultiSyncCollector if "overlap" in options else MultiAsyncCollector
    with kind(Logged, echo, **SIZES, **options) as collector:
        next(collector)
        assert wait_until(lambda: len((tmp_path / "steps").read_text()) >= 8 * (1 + ahead))
        assert sum(collector.call("steps")) == 8 * (1 + ahead)


@pytest.mark.parametrize(("workers", "backlog", "weights"), [(2, 1, "copy"), (8, 2, "auto"), (4, 4, "auto")])
def test_a_batch_from_all_workers_has_every_env_and_lags_by_the_backlog_at_most(workers, backlog, weights):
    policy, batches = Constant(0), []
    envs = [lambda slow=index % 4: Counter(delay=0.0005 * slow) for index in range(8)]
    options = {"batch_from": "all_workers", "max_backlog": backlog, "weights": weights}
    with MultiAsyncCollector(envs, policy, num_workers=workers, frames_per_batch=32, **options) as collector:
        for version in range(40):
            batches.append(batch := next(collector).clone())
            acted = batch["collector", "policy_version"]
            assert (batch["collector", "traj_ids"][:, 0] % 8).tolist() == list(range(8))
            assert torch.equal(batch["action"][..., 0].long(), acted)
            assert version - backlog <= acted.min() <= acted.max() <= version
            policy.set(version + 1)
            collector.update_policy_weights_()
    for row in rows_by_env(batches, 8).values():
        assert_counts(row, 3)


@pytest.mark.filterwarnings("ignore:replacing a worker")
@pytest.mark.parametrize("kind", [MultiAsyncCollector, pytest.param(RayCollector, marks=pytest.mark.slow)])
def test_a_replacement_makes_up_every_batch_that_the_lost_worker_owed(kind, request, tmp_path):
    own = {"sync": False} if kind is RayCollector else {}
    if own:
        request.getfixturevalue("recycled_actors")
    envs = [lambda: Counter(1000), lambda: Faulty("raise", tmp_path / "once", length=1000)]
    options = {"batch_from": "all_workers", "max_backlog": 3, "max_restarts": 1, "total_frames": 40}
    with kind(envs, echo, **SIZES, **options, **own) as collector:
        rows = rows_by_env(list(collector), 2)
    assert values(rows[0], "observation") == list(range(1, 21))
    assert values(rows[1], "observation") == [1, 2, 3, 4, *range(1, 17)]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (MultiSyncCollector, {"overlap": "yes"}, "overlap=yes is not an option"),
        (MultiAsyncCollector, {"batch_from": "all"}, "use one of one_worker, all_workers"),
        (MultiAsyncCollector, {"max_backlog": 0}, "max_backlog=0 is too small"),
        (MultiAsyncCollector, {"batch_from": "all_workers", "num_envs": 6}, "num_envs=6; use 6 or 12"),
    ],
)
def test_what_cannot_work_ahead_is_refused_with_the_reason(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(Counter, Constant(), frames_per_batch=8, **options)
