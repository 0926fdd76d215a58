"""What every algorithm promises the training loop."""

import functools
import io
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from omegaconf import OmegaConf
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from runner.algorithms.interface import Clock
from tests.runner.algorithms.building import ALL, CONF, VECTOR, build, feed, rollout, same_state, small

NORMALIZED = {"normalize_observations": True}
WITH_RECURRENT = [(name, {}) for name in ALL] + [("ppo", {"recurrent": kind}) for kind in ("lstm", "gru")]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def train(algorithm, batch, frames=None):
    torch.manual_seed(1)
    return feed(algorithm, batch, frames)


@pytest.mark.parametrize("name", ALL)
def test_the_seed_alone_decides_the_weights(name):
    random_state = torch.get_rng_state()
    first, again, other = (small(name, seed=seed).state_dict() for seed in (3, 3, 4))
    assert same_state(first, again)
    assert not same_state(first, other)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("name", "settings"), WITH_RECURRENT)
def test_a_loaded_algorithm_goes_on_exactly_as_the_saved_one_with_other_envs(name, settings, tmp_path):
    first, resumed = small(name, settings | NORMALIZED), small(name, settings | NORMALIZED, seed=9)
    feed(first, rollout(first, envs=1, time=24))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    addresses = [tensor.data_ptr() for tensor in resumed.policy.state_dict().values()]
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert addresses == [tensor.data_ptr() for tensor in resumed.policy.state_dict().values()]
    if first.replay is not None:
        first.replay.save(tmp_path / "replay")
        resumed.replay.restore(tmp_path / "replay")
    batch = rollout(first, envs=4, time=4)
    assert train(first, batch, 40) == train(resumed, batch, 40)
    assert same_state(first.state_dict(), resumed.state_dict())


def test_a_state_that_does_not_fit_is_refused_whole():
    algorithm = small("sac")
    before = algorithm.state_dict()
    with pytest.raises(ValueError, match=r"linears.0.weight is \[9, 3\] in the checkpoint but \[8, 3\]"):
        algorithm.load_state_dict(small("sac", {"hidden": [9]}).state_dict())
    assert same_state(algorithm.state_dict(), before)


@pytest.mark.parametrize("name", ALL)
def test_an_early_state_acts_as_it_did_and_acting_leaves_the_statistics_alone(name):
    algorithm, observation = small(name, NORMALIZED), torch.randn(30, 3)

    @torch.no_grad()
    def act():
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return algorithm.policy(observation)

    feed(algorithm, rollout(algorithm))
    early, actions = algorithm.state_dict(), act()
    drifted = rollout(algorithm)
    assert same_state(algorithm.state_dict(), early)
    drifted["observation"] += 50
    drifted["next", "observation"] += 50
    feed(algorithm, drifted, 32)
    assert algorithm.policy.normalizer.mean.min() > 3
    algorithm.load_state_dict(early)
    assert_close(act(), actions, rtol=0, atol=0)


@pytest.mark.usefixtures("noise_from_the_cpu")
@pytest.mark.parametrize(("name", "settings"), WITH_RECURRENT)
def test_an_update_on_another_device_is_the_one_on_the_cpu(name, settings, second_device):
    here = small(name, settings | NORMALIZED)
    there = small(name, settings | NORMALIZED, device=second_device, graphs="off")
    batch, frames = rollout(there, time=4), 2 if here.offline else 16
    assert train(there, batch, frames) == pytest.approx(train(here, batch, frames), rel=1e-3, abs=1e-4)
    assert_close(there.state_dict(), here.state_dict(), rtol=1e-3, atol=1e-4)
    assert {weight.device.type for weight in there.policy.parameters()} == {second_device.type}
    there.load_state_dict(here.state_dict())
    assert same_state(there.state_dict(), here.state_dict())


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ALL)
def test_an_update_reads_no_value_back_to_the_host(name):
    algorithm = small(name, NORMALIZED)
    batch = rollout(algorithm)
    batch["collector", "mask"] = torch.ones(2, 8, dtype=torch.bool)
    with Operations() as operations:
        algorithm.update(batch, Clock(16, 0))
    assert "_fused_adam_" in operations.names
    assert not operations.names & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["off", "reduce-overhead"])
@pytest.mark.parametrize("name", ALL)
def test_an_update_never_waits_for_the_gpu(name, mode):
    torch.compiler.reset()
    algorithm = small(name, NORMALIZED, device="cuda", compile=mode, graphs="on")
    batch = rollout(algorithm)
    for frames in range(16, 176, 16):  # compiling and capturing do wait
        feed(algorithm, batch, frames)
    batch = batch.cuda() if algorithm.replay is None else batch
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = algorithm.update(batch, Clock(176, 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(math.isfinite(value) for value in metrics.values())


def check_compiled_against_eager(name, settings, mode):
    torch.compiler.reset()
    eager, compiled = small(name, settings), small(name, settings, compile=mode)
    batch, frames = rollout(eager), 2 if eager.offline else 16
    for so_far in (frames, 2 * frames):  # an optimiser's first step is never compiled
        expected = pytest.approx(train(eager, batch, so_far), rel=1e-3, abs=1e-4)
        assert train(compiled, batch, so_far) == expected
    with torch.compiler.set_stance("fail_on_recompile"):  # although the schedules have moved on
        train(compiled, batch, 3 * frames)
    train(eager, batch, 3 * frames)
    assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_each_loss_compiles_to_one_graph_that_agrees_with_eager(name, monkeypatch):
    # Generating C++ for all ten would take minutes. This traces the same graphs and runs them as they are.
    trace = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(torch, "compile", lambda loss, **_: trace(loss))
    settings = {"lr_schedule": "linear"} | ({"clip_schedule": "linear"} if name == "ppo" else {})
    check_compiled_against_eager(name, settings, "default")


@pytest.mark.parametrize(("name", "mode"), [("ppo", "default"), ("sac", "reduce-overhead")])
def test_generated_code_agrees_with_eager(name, mode):
    with torch._inductor.config.patch(fallback_random=True):
        check_compiled_against_eager(name, {"hidden": [512, 512], "lr": 1e-5}, mode)


@pytest.mark.parametrize("name", ALL)
def test_bfloat16_changes_the_loss_only_slightly(name):
    fine, coarse = (
        small(name, {"hidden": [1024, 1024], "lr": 1e-6}, precision=p) for p in ("float32", "bfloat16")
    )
    batch, frames = rollout(fine), 2 if fine.offline else 16
    expected, metrics = train(fine, batch, frames), train(coarse, batch, frames)
    assert metrics != expected
    assert metrics == pytest.approx(expected, rel=0.03, abs=0.03)


class Wide(nn.Linear):
    def __init__(self, space, width):
        super().__init__(space.shape[0], width)


@pytest.mark.parametrize("name", ALL)
def test_a_users_network_is_trained(name):
    algorithm = small(name, {"network": {"_target_": f"{__name__}.Wide", "width": 11}})
    (network,) = [module for module in algorithm.policy.modules() if isinstance(module, Wide)]
    before = network.weight.clone()
    feed(algorithm, rollout(algorithm))
    assert before.shape == (11, 3)
    assert not torch.equal(network.weight, before)


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("dqn", Box(-1.0, 1.0, (1,)), "DQN needs a Discrete or MultiDiscrete action space"),
        *[(name, Discrete(2), "needs continuous actions") for name in ALL[4:]],
        ("sac", Box(-np.inf, 1.0, (1,)), "SAC needs bounded actions"),
        ("ppo", Dict(a=Discrete(2)), "do not support the action space Dict"),
        ("a2c", Box(0, 5, (1,), np.int64), "do not support the action space Box"),
    ],
)
def test_an_action_space_that_cannot_be_served_is_refused(name, space, message):
    with pytest.raises(ValueError, match=message):
        small(name, action_space=space)


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("ppo", "lr=-0.1"),
        ("ppo", "lr=.nan"),
        ("ppo", "epochs=0"),
        ("ppo", "gamma=1.5"),
        ("ppo", "hidden=[64,0]"),
        ("ppo", "recurrent=rnn"),
        ("ppo", "target_kl=0"),
        ("a2c", "lr_schedule=adaptive"),
        ("sac", "activation=swish"),
        ("a2c", "estimator=retrace"),
        ("dqn", "epsilon_end=-1"),
        ("dqn", "replay.sampler=newest"),
        ("td3", "updates_per_frame=0"),
        ("sac", "tau=0"),
        ("sac", "replay.capacity=0"),
        ("redq", "target_critics=11"),
        ("iql", "expectile=1"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, override):
    with pytest.raises((ValueError, TypeError), match=f"algo.{override.split('=')[0]}"):
        build(name, OmegaConf.from_dotlist([override]))


@pytest.mark.parametrize("path", sorted((CONF / "preset").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_preset_builds_and_its_batch_divides_among_two_workers(path):
    name, env = path.stem.split("_", 1)
    config = OmegaConf.merge(OmegaConf.load(CONF / "algo" / f"{name}.yaml"), OmegaConf.load(path))
    assert (CONF / "env" / f"{env}.yaml").exists()
    space = Dict(actor=VECTOR, critic=VECTOR) if env == "mjlab" else VECTOR
    assert build(name, config.algo, space).settings.lr == config.algo.lr
    envs = config.collector.num_envs or 2
    assert envs % 2 == config.collector.frames_per_batch % envs == 0
