import math

import gymnasium as gym
import pytest
import torch

from collectors.errors import InputError
from runner import evaluate_policy, load_policy
from runner.algorithms.blocks.off_policy import TD_ERROR, Transitions
from runner.evaluation.exporting import export_policy
from runner.evaluation.loading import load_run
from runner.evaluation.video import record_video
from tests.runner.masks.envs import Doors, TeamOfDoors

MASKED = (
    "env=gym",
    "env.id=tests.runner.masks.envs:Doors-v0",
    "env.action_mask=legal",
    "total_frames=96",
    "collector.num_envs=2",
    "collector.frames_per_batch=24",
    "algo.hidden=[8]",
    "eval.episodes=1",
)
PPO = (*MASKED, "algo=ppo", "algo.epochs=1", "algo.entropy_coef=0.1")
DQN = (*MASKED, "algo=dqn", "algo.init_random_frames=24", "algo.updates_per_frame=0.1", "algo.n_step=2")
MULTI, OBSERVED = "+env.kwargs.multi=true", "+env.kwargs.where=observation"
TENSORS = ("env.id=tests.runner.masks.envs:TensorDoors-v0", "env.backend=native", "graphs=check")
TEAM = ("env.id=tests.runner.masks.envs:TeamOfDoors", "env.backend=pettingzoo")
RESET_STEPS = ("env.backend=native", "+env.kwargs.mode=NEXT_STEP")


def finished(run):
    assert run.status == 0, run.err
    assert run.column("eval/return_mean")[-1] == 3
    losses = [x for row in run.rows for name, x in row.items() if name.startswith("loss/")]
    assert losses
    assert all(map(math.isfinite, losses))
    return run


@pytest.mark.parametrize(
    "args",
    [
        (*PPO, MULTI, *RESET_STEPS, "algo.recurrent=gru", "algo.recurrent_size=4", "graphs=check"),
        (*PPO, OBSERVED, "algo.actor_observations=[age]", "algo.normalize_observations=true"),
        (*PPO, *TENSORS),
        (*MASKED, "algo=a2c", MULTI, OBSERVED, "eval.deterministic=false", "env.backend=sync"),
        (*MASKED, "algo=reinforce", "collector=multiasync"),
        (*DQN, "algo.dueling=true", "algo.normalize_observations=true", *RESET_STEPS, "graphs=check"),
        (*DQN, MULTI, "algo.dueling=true", "graphs=check", "collector=multisync", "weights=snapshot"),
        (*DQN, OBSERVED, "collector=multisync", "weights=central"),
        (*DQN, *TENSORS, "algo.replay.on_device=true"),
    ],
    ids=lambda args: " ".join(args[len(MASKED) :]),
)
@pytest.mark.slow
def test_a_run_sends_only_legal_actions(train, args):
    finished(train(*args))


def test_the_entropy_is_that_of_the_legal_actions_in_the_metric_and_in_the_loss(train):
    run = finished(train(*PPO, MULTI, "algo.lr=1e-12"))
    assert run.column("train/entropy")[0] == pytest.approx(math.log(2 * 2), abs=1e-3)
    # The ratio is 1 and the advantages have mean 0, which leaves the entropy bonus.
    assert run.column("loss/policy")[0] == pytest.approx(-0.1 * math.log(2 * 2), abs=1e-3)


@pytest.mark.parametrize(("double", "expected"), [(False, [4, 9]), (True, [2, 5])])
def test_the_target_of_dqn_is_the_best_legal_value(train, double, expected):
    dqn = load_run(train(*DQN, f"algo.double={double}").folder, "last", "cpu").algorithm
    dqn.target = lambda observation: torch.tensor([[9.0, 4, 2, 5, 1]] * 2)
    dqn.policy.q.forward = lambda observation: torch.tensor([[0.0, 1, 2, 8, 3]] * 2)
    after = {"action_mask": torch.tensor([[0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]).bool()}
    batch = Transitions(after, torch.zeros(2, 1).long(), torch.zeros(2), torch.ones(2), after)
    assert (-dqn.loss(batch)[1][TD_ERROR][0]).tolist() == expected


@pytest.mark.slow
def test_dqn_values_several_choices_as_the_mean_of_each_ones_best_legal_value(train, tmp_path):
    folder = train(*DQN, MULTI, OBSERVED, "algo.double=false").folder
    dqn, age = load_run(folder, "last", "cpu").algorithm, torch.zeros(2, 1)
    values = torch.tensor([[1.0, 2, 3, 99, 99, 50, 40, 30, 20, 10]] * 2)  # 99 is padding
    dqn.target = dqn.policy.q.forward = lambda observation: values
    after = {"age": age, "legal": torch.tensor([[1, 1, 0, 0, 1, 1, 0, 0], [0] * 8]).bool()}
    action = dqn.policy.from_env(torch.tensor([[1, -2], [3, 2]]))
    errors = dqn.loss(Transitions(after, action, torch.zeros(2), torch.ones(2), after))[1][TD_ERROR]
    assert errors[0].tolist() == [(1 + 50) / 2 - (2 + 40) / 2, (3 + 10) / 2 - (3 + 50) / 2]
    export_policy(folder, tmp_path / "policy.pt2")
    only = {"age": age, "legal": torch.tensor([[0, 0, 1, 0, 0, 0, 0, 1], [0, 1, 0, 0, 0, 0, 1, 0]]).bool()}
    assert torch.export.load(tmp_path / "policy.pt2").module()(only).tolist() == [[3, 2], [2, 1]]


@pytest.mark.parametrize("args", [(*PPO, MULTI), (*DQN, OBSERVED)], ids=["info", "observation"])
@pytest.mark.slow
def test_a_stored_run_resumes_and_its_policy_obeys_the_mask(train, resume, tmp_path, args):
    run = finished(resume(train(*args), "total_frames=120"))
    assert "cannot resume with env.action_mask=None" in resume(run, "env.action_mask=null").err
    assert evaluate_policy(run.folder)["eval/return_mean"] == 3
    policy = load_policy(run.folder, deterministic=False)
    for env in (Doors(**run.config["env"]["kwargs"]), policy.make_env()):
        observation, info = env.reset()
        for _ in range(3):
            observation, *_, info = env.step(policy(observation, info))
        with pytest.raises(InputError, match="Doors-v0 has no legal action"):
            policy(observation, info)
    with pytest.raises(InputError, match="the policy needs the action mask in"):
        policy([0.0])


@pytest.mark.parametrize("args", [(*PPO, MULTI), (*DQN, OBSERVED)], ids=["info", "observation"])
def test_each_agent_of_a_team_obeys_its_own_mask(train, args):
    run = train(*args, *TEAM)
    assert run.status == 0, run.err
    assert run.column("eval/team_return_mean")[-1] == 3 + 2
    policy, env = load_policy(run.folder, deterministic=False), TeamOfDoors(**run.config["env"]["kwargs"])
    observations, infos = env.reset()
    while env.agents:
        observations, *_, infos = env.step(policy({x: observations[x] for x in env.agents}, infos))


def test_a_video_obeys_the_mask(train, tmp_path):
    record_video(load_run(train(*PPO).folder, "last", "cpu"), tmp_path / "doors.mp4", 0, 10)
    assert (tmp_path / "doors.mp4").stat().st_size


def test_the_only_legal_action_is_chosen_whatever_the_noise_and_once_exported(train, monkeypatch, tmp_path):
    folder = train(*PPO, MULTI, OBSERVED).folder
    mask = torch.tensor([[0, 0, 1, 0, 0, 0, 0, 1], [0, 1, 0, 0, 0, 0, 1, 0]]).bool()
    observation = {"age": torch.zeros(2, 1), "legal": mask}
    module = load_run(folder, "last", "cpu").algorithm.policy
    export_policy(folder, tmp_path / "policy.pt2")
    assert torch.export.load(tmp_path / "policy.pt2").module()(observation).tolist() == [[3, 2], [2, 1]]
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)  # Gumbel noise of -inf
    assert module(observation)[0].tolist() == [[3, 2], [2, 1]]


def flatten(space):
    assert space == gym.spaces.Box(0, 3, (1,))
    return torch.nn.Flatten()


def test_a_network_of_ones_own_sees_the_observation_as_the_env_gives_it(train):
    finished(train(*PPO, f"+algo.network._target_={__name__}.flatten"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["algo=sac"], "SAC does not obey env.action_mask=legal; use algo=ppo"),
        (["env.id=Pendulum-v1"], "needs Discrete or MultiDiscrete actions, but Pendulum-v1 has Box"),
        (["env.action_mask=mask"], "gave no such entry: its observation has none, and its info ['legal']"),
        ([OBSERVED, "env.action_mask=age"], "Discrete(5, start=2) needs 5 flags"),
        (["+env.kwargs.stuck_at=1"], "Doors-v0 (env 0) at step 1: there is no legal action"),
        ([*TEAM, "+env.kwargs.stuck_at=2"], "(env 0, agent late) at step 1: there is no legal action"),
    ],
)
def test_a_mistake_is_named(train, args, message):
    run = train(*MASKED, *args)
    assert run.status
    assert message in run.err
    assert "Traceback" not in run.err
