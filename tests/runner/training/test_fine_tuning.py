"""`init_from`. Several learners are in learners/test_ranks.py."""

import copy
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import runner
from collectors.errors import InputError
from runner.algorithms.ppo import PPO
from runner.storage.checkpoints import read_state
from tests.runner.fixtures import behaviour
from tests.runner.runs import DIAL, Run

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
TINY = ("logger=none", "device=cpu", "algo.hidden=[8]", "eval.episodes=0", "env=pendulum")
TINY += ("total_frames=64", "collector.num_envs=2", "collector.frames_per_batch=32")
ON_POLICY = (*TINY, "algo.epochs=1", "algo.normalize_observations=true")
REPLAY = (*TINY, "algo.minibatch_size=8", "algo.replay.capacity=1000")
ONLINE = (*REPLAY, "algo.init_random_frames=32", "algo.updates_per_frame=0.125")
WRAPPED = "env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]"


class Start(runner.Callback):
    """The algorithm before its first update, and what it collected first."""

    batch = None

    def on_start(self, run):
        self.state, self.policy = run.algorithm.state_dict(), copy.deepcopy(run.algorithm.policy)
        self.tensors = self.state["tensors"] | self.state["added"]

    def on_batch(self, run, batch):
        self.batch = batch.clone() if self.batch is None else self.batch


class Dies(runner.Callback):
    def on_start(self, run):
        raise SystemExit("before any checkpoint")


class WithHeads(PPO):
    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        self.head, self.heads = torch.nn.Linear(3, 1), [torch.nn.Linear(3, 1)]
        self.offset = torch.nn.Parameter(torch.randn(()))
        self.own = torch.optim.Adam(self.head.parameters())

    def learn(self, batch, progress, skip):
        self.head(batch.observation).square().mean().backward()
        self.own.step()
        return super().learn(batch, progress, skip)

    def loss(self, batch, clip):
        loss, metrics = super().loss(batch, clip)
        return loss + (self.heads[0](batch.observation) + self.offset).square().mean(), metrics


HEADS = f"algo._target_={__name__}.WithHeads"


def last_state(folder):
    return read_state(max(Path(folder).glob("checkpoints/frames-*")))


def last_tensors(folder):
    state = last_state(folder)["algorithm"]
    return state["tensors"] | state["added"]


def under(tensors, *parts):
    found = {name: tensor for name, tensor in tensors.items() if name.startswith(parts)}
    assert all(any(name.startswith(part) for name in found) for part in parts)
    return found


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return runner.train(*ON_POLICY, "eval.episodes=1", folder=tmp_path_factory.mktemp("ppo")).folder


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sac")
    return runner.train(*ONLINE, "algo=sac", f"record={folder}/data", folder=folder / "run").folder


@pytest.fixture
def tune(tmp_path):
    def run(source, *overrides, folder="tuned"):
        start, source = Start(), f"init_from={source}"
        start.result = runner.train(*overrides, source, "seed=7", callbacks=[start], folder=tmp_path / folder)
        return start

    return run


@pytest.mark.parametrize("within", ["", "checkpoints/best.pt", "checkpoints/frames-000000000064"])
def test_networks_and_normalisers_are_taken_and_the_optimiser_and_schedule_are_new(ppo, tune, within):
    start = tune(ppo / within, *ON_POLICY, "algo.lr=0.5e-3", "algo.lr_schedule=linear", "log_every_frames=32")
    parts = "policy.actor", "policy.normalizer", "policy.distribution", "critic", "scale_reward"
    assert_close(under(start.tensors, *parts), under(last_tensors(ppo), *parts), rtol=0, atol=0)
    assert not any(tensor.any() for tensor in under(start.tensors, "descend").values())
    rates = {row["frames"]: row["train/lr"] for row in start.result.metrics}
    assert rates == pytest.approx({32: 0.5e-3, 64: 0.25e-3})


def test_a_checked_graph_learns_the_same_from_it(ppo, tune):
    runs = [tune(ppo, *ON_POLICY, "total_frames=192", f"graphs={x}", folder=x) for x in ("check", "off")]
    assert_close(*(last_tensors(run.result.folder) for run in runs))


def test_workers_act_with_it_from_the_first_step(ppo, tune):
    batch = tune(ppo, *ON_POLICY, "collector=multisync", "weights=snapshot").batch.reshape(-1)
    assert_close(batch["distribution"], runner.load_policy(ppo).module(batch["observation"])[2])


def test_a_subclass_has_its_additions_but_not_their_optimisers(ppo, tune, capfd):
    first = tune(ppo, *ON_POLICY, HEADS, folder="first").result.folder
    assert "That run has no head, heads.0, offset, so this one's start untrained" in capfd.readouterr().err
    second, parts = tune(first, *ON_POLICY, HEADS), ("head.", "heads.0", "offset")
    assert_close(under(second.tensors, *parts), under(last_tensors(first), *parts), rtol=0, atol=0)
    assert last_state(first)["algorithm"]["optimizers"]["own"]["state"]
    assert not second.state["optimizers"]["own"]["state"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("ppo-lstm", (*ON_POLICY, "algo.recurrent=lstm", "algo.recurrent_size=4")),
        ("sac", (*ONLINE, "algo=sac")),
    ],
)
def test_a_run_of_format_1_acts_as_it_did(name, overrides, tune):
    then, start = torch.load(FIXTURES / name / "behaviour.pt"), tune(FIXTURES / name, *overrides)
    (folder := start.result.folder / "checkpoints").rename(folder.with_name("aside"))
    algorithm = runner.evaluation.loading.load_run(start.result.folder, "last", "cpu").algorithm
    assert_close(behaviour.outputs(algorithm, then["inputs"]), then["outputs"])


def test_it_needs_nothing_of_the_old_run_even_before_its_first_checkpoint(tmp_path):
    old = runner.train(*ON_POLICY, WRAPPED, folder=tmp_path / "old run")
    weights, statistics = last_tensors(old.folder), last_state(old.folder)["wrapper_statistics"]
    new, score = Run(tmp_path / "new"), runner.evaluate_policy(old.folder, episodes=1)
    with pytest.raises(BaseException, match="before any checkpoint"):
        runner.train(*ON_POLICY, WRAPPED, f"init_from={old.folder}", callbacks=[Dies()], folder=new.folder)
    shutil.rmtree(old.folder)
    assert new.checkpoints == []
    assert runner.evaluate_policy(new.folder, episodes=1) == score

    runner.train(f"resume={new.folder}", callbacks=[start := Start()])
    assert_close(under(start.tensors, "policy", "critic"), under(weights, "policy", "critic"))
    counts = [
        x["obs_rms"]["count"]["<array>"] for x in (statistics, last_state(new.folder)["wrapper_statistics"])
    ]
    assert counts[1] - counts[0] == pytest.approx(33)  # each env's reset and 32 steps

    trained = last_tensors(new.folder)
    runner.train(f"resume={new.folder}", "total_frames=96", callbacks=[start := Start()])
    assert_close(start.tensors, trained)


def test_sac_has_its_targets_and_collects_its_warm_up_with_the_policy(sac, tune, tmp_path):
    state = last_state(sac)
    tensors = state["algorithm"]["tensors"]
    tensors["policy.actor.mlp.linears.1.weight"].zero_()
    tensors["policy.actor.mlp.linears.1.bias"].copy_(torch.tensor([math.atanh(0.5), -20]))
    torch.save(state, tmp_path / "moved.pt")
    start = tune(tmp_path / "moved.pt", *ONLINE, "algo=sac")
    assert_close(
        under(start.tensors, "critics", "target", "alpha"), under(tensors, "critics", "target", "alpha")
    )
    assert_close(start.batch["action"], torch.ones(2, 16, 1))  # half of the largest torque
    assert last_state(start.result.folder)["algorithm"]["updates"] == 4


def test_the_new_runs_bounds_and_fixed_temperature_hold(sac, tune, capfd):
    wider = "env.wrappers=[{_target_:gymnasium.wrappers.RescaleAction,min_action:-5.0,max_action:5.0}]"
    start = tune(sac, *ONLINE, "algo=sac", wider, "algo.learn_alpha=false", "algo.initial_alpha=0.25")
    assert start.tensors["policy.scale.high"].tolist() == [5]
    assert start.tensors["alpha.log_alpha"].exp() == pytest.approx(0.25)
    assert "spaces differ from that run's, in policy.scale.low" in capfd.readouterr().err


def test_dqn_explores_by_its_new_schedule(tune):
    image = "env=gym", "env.id=tests.runner.tiny_envs:ImagePuzzle-v0", "algo=dqn", "algo.dueling=true"
    start = tune(FIXTURES / "dqn-cnn", *ONLINE, *image, "algo.epsilon_start=0.125")
    assert start.tensors["policy.epsilon"] == 0.125


@pytest.mark.parametrize(("offline", "online"), [("cql", "sac"), ("iql", "sac"), ("iql", "td3")])
def test_an_offline_run_goes_online_with_its_actions_and_critics(offline, online, sac, tune, tmp_path):
    data = f"algo={offline}", f"dataset={sac.parent}/data", "total_frames=4", "collector.frames_per_batch=4"
    old = runner.train(*REPLAY, *data, "algo.normalize_observations=true", folder=tmp_path / "old")
    start = tune(old.folder, *ONLINE, f"algo={online}", "algo.normalize_observations=true")
    before, observation = last_tensors(old.folder), np.float32([0.6, 0.8, -3])
    policy = runner.load_policy(start.result.folder, start.result.folder / "init_from.pt")
    assert_close(policy(observation), old.policy(observation))
    assert_close(under(start.tensors, "critics"), under(before, "critics"))
    if online == "td3":
        assert_close(
            *(start.tensors[f"{x}.mlp.linears.0.weight"] for x in ("target_actor.copy", "policy.actor"))
        )
    elif offline == "iql":
        assert_close(start.policy.gaussian(torch.randn(1, 3))[1][0], before["gaussian.log_std"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "algo.hidden=[16]",
            r"actor.linears.0.weight is \[8, 3\] in that run but \[16, 3\] .* algo.hidden=\[8\]",
        ),
        ("algo.normalize_observations=false", r"normalizer.count is \[\] .* absent .*_observations=true"),
        ("env.id=MountainCarContinuous-v0", r"normalizer.mean is \[3\] in that run but \[2\]"),
        ("algo.activation=relu", "another activation; use algo.activation=tanh"),
    ],
)
def test_a_mismatch_is_named_and_leaves_the_folder_free(override, message, ppo, tune):
    with pytest.raises(InputError, match=message):
        tune(ppo, *ON_POLICY, override)
    assert tune(ppo, *ON_POLICY).result.summary["status"] == "finished"


def test_what_holds_no_networks_is_refused(ppo, tune, train, tmp_path):
    unsaved = runner.train(*ON_POLICY, "checkpoint.keep=0", folder=tmp_path / "unsaved").folder
    dial = train(*DIAL, "env.id=tests.runner.user_code:Ladder-v0", "total_frames=8", "eval.episodes=0").folder
    for source, message in {
        tmp_path / "nowhere": "does not exist",
        ppo / "checkpoints": "not a run folder",
        ppo / "config.yaml": "is damaged",
        unsaved: "has saved no checkpoint",
        dial: "a state_dict of its own",
    }.items():
        with pytest.raises(InputError, match=message):
            tune(source, *ON_POLICY)
