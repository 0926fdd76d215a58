"""Torch's own tools work on a trained policy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.testing import assert_close

from runner import load_policy
from tests.runner.algorithms.building import feed, rollout, small
from tests.runner.runs import ROOT

STORED = ROOT / "tests/runner/fixtures/format-1"
RUNS = ["ppo", "sac", "ppo-lstm", "a2c-gru", "dqn-cnn", "td3-dict"]


def loaded(name, **options):
    inputs = torch.load(STORED / name / "behaviour.pt")["inputs"]["acting"]
    return load_policy(STORED / name, **options).module, tuple(inputs)


@pytest.mark.parametrize("name", RUNS)
def test_an_export_of_a_loaded_module_is_deterministic_and_acts_as_it_did(name):
    module, inputs = loaded(name)
    exported = torch.export.export(module, inputs)
    assert "rand" not in exported.graph_module.code
    then = torch.load(STORED / name / "behaviour.pt")["outputs"][0]
    for version in (module, exported.module(), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        outputs = version(*inputs)
        assert_close(outputs[0] if isinstance(outputs, tuple) else outputs, then)


def test_a_loaded_module_explores_if_asked_to_when_loaded_or_when_called():
    module, inputs = loaded("sac", deterministic=False)
    assert not torch.equal(module(*inputs), module(*inputs))
    module, _ = loaded("sac")
    with set_interaction_type(InteractionType.RANDOM):
        assert not torch.equal(module(*inputs), module(*inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["sac", "phasic-ppo", "ppo-lstm", "a2c-gru"])
def test_vmap_and_jacrev_agree_with_loops_and_autograd(name):
    module, (observations, *state) = loaded(name)

    def act(observation):
        outputs = module(observation[None], *[hidden[:1] for hidden in state])
        return (outputs[2] if isinstance(outputs, tuple) else outputs)[0]  # on-policy: the distribution

    assert_close(torch.func.vmap(act)(observations), torch.stack(list(map(act, observations))))
    jacobian = torch.func.jacrev(act)(observations[0])
    assert jacobian.abs().sum() > 0
    assert_close(jacobian, torch.autograd.functional.jacobian(act, observations[0]))


def test_one_vmap_runs_an_ensemble_of_policies():
    policies, observation = [small("td3", seed=seed).policy for seed in range(3)], torch.randn(4, 3)
    with set_interaction_type(InteractionType.DETERMINISTIC):
        call = torch.func.vmap(lambda state: torch.func.functional_call(policies[0], state, observation))
        assert_close(
            call(torch.func.stack_module_state(policies)), torch.stack([p(observation) for p in policies])
        )


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_hooks_on_every_layer_see_acting_and_learning(name):
    algorithm, forward, backward = small(name, {"recurrent": "gru"} if name == "ppo" else {}), set(), set()
    modules = {m for m in algorithm.policy.modules() if not isinstance(m, nn.ModuleList)}
    modules -= {
        getattr(algorithm.policy, part, None) for part in ("distribution", "scale")
    }  # have no forward
    layers = {module for module in modules if isinstance(module, nn.Linear | nn.GRUCell)}
    for module in modules:
        module.register_forward_hook(lambda module, *_: forward.add(module))
    for layer in layers:
        layer.register_full_backward_hook(lambda module, *_: backward.add(module))
    feed(algorithm, rollout(algorithm))
    assert (forward, backward) == (modules, layers)


def test_a_state_dict_of_format_1_loads_into_the_module_itself():
    module, inputs = loaded("ppo-lstm")
    fresh = copy.deepcopy(module)
    for parameter in fresh.parameters():
        nn.init.zeros_(parameter)
    saved = torch.load(next(STORED.glob("ppo-lstm/checkpoints/*/state.pt")))["algorithm"]["tensors"]
    fresh.load_state_dict(
        {key.removeprefix("policy."): x for key, x in saved.items() if key.startswith("policy.")}
    )
    np.testing.assert_array_equal(fresh(*inputs)[0].detach(), module(*inputs)[0].detach())
