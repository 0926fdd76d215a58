"""Batches as others take them: TorchRL, `split_trajectories`, and the examples in the docs."""

import re
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from collectors import Collector, MultiSyncCollector, split_trajectories
from tests.collectors.policies import echo
from tests.collectors.tiny_envs import Counter, counters, vector_of_counters

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.slow
def test_torchrls_gae_and_replay_buffer_take_a_batch_unchanged():
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.objectives.value import GAE

    envs = [lambda: Counter(2), lambda: Counter(2, truncates=True)]
    with MultiSyncCollector(envs, echo, frames_per_batch=8) as collector:
        batch = next(collector)
    value = TensorDictModule(nn.Identity(), ["observation"], ["state_value"])
    targets = GAE(gamma=0.5, lmbda=1.0, value_network=value)(batch)["value_target"]
    assert targets[..., 0].tolist() == [[1.5, 1, 1.5, 1], [2.25, 2.5, 2.25, 2.5]]
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=20)
    buffer.extend(batch.reshape(-1))
    sample = buffer.sample()
    assert torch.equal(sample["next", "observation"], sample["observation"] + 1)


@pytest.mark.slow
def test_a_torchrl_actor_runs_in_workers_with_all_its_outputs():
    from torchrl.modules import ProbabilisticActor

    logits = TensorDictSequential(TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"]))
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    with MultiSyncCollector("CartPole-v1", actor, num_workers=1, frames_per_batch=64, seed=0) as collector:
        batch = next(collector)
    expected = batch["logits"].log_softmax(-1).gather(-1, batch["action"][..., None])[..., 0]
    torch.testing.assert_close(batch["action_log_prob"], expected)
    assert batch["action"].unique().tolist() == [0, 1]


@pytest.mark.parametrize("env", [counters([2, 3]), lambda: vector_of_counters([2, 3], "opaque")])
def test_split_trajectories_pads_each_episode(env):
    with Collector(env, echo, frames_per_batch=10) as collector:
        split = split_trajectories(next(collector))
    masked = callable(env)
    first = [[1, 2, 0], [1, 2, 0]] if masked else [[1, 2, 0], [1, 2, 0], [1, 0, 0]]
    assert split["observation"][..., 0].tolist() == [*first, [1, 2, 3], [1, 0, 0] if masked else [1, 2, 0]]
    assert torch.equal(split["collector", "mask"], split["observation"][..., 0] > 0)


@pytest.mark.parametrize("page", ["collectors.md", "switching.md"])
@pytest.mark.slow
def test_the_examples_in_the_docs_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    scope = {"__name__": "__main__", "value": lambda observation: observation[:, :1]}
    for block in blocks:
        exec(block, scope)
