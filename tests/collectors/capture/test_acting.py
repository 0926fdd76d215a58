"""`compile_policy`, `cudagraph_policy`, and workers that act on a GPU."""

from functools import partial

import pytest
import torch
from tensordict.nn import CudaGraphModule, TensorDictModule
from torch import nn

from collectors import Collector, MultiSyncCollector
from tests.collectors.conftest import only
from tests.collectors.policies import Constant
from tests.collectors.tiny_envs import Counter, Faulty


def assert_follows_updates(setup, collector, policy):
    for value in (2, 3, 4, 5):
        policy.set(value)
        collector.update_policy_weights_()
        assert all((batch["action"] == value).all() for batch in setup.fresh(collector))


@only("single-shared", "multisync-central", "multiasync-snapshot")
@pytest.mark.slow
def test_a_compiled_policy_follows_updates(setup):
    policy = Constant(1)
    assert_follows_updates(setup, setup(Counter, policy, compile_policy={"backend": "aot_eager"}), policy)


@only("single", "multi")
def test_a_policy_of_plain_layers_is_compiled_by_the_executor_and_follows_updates(setup):
    policy = nn.Linear(3, 1)
    collector = setup("Pendulum-v1", policy, compile_policy=True)
    for _ in range(4):
        policy.reset_parameters()
        collector.update_policy_weights_()
        for batch in setup.fresh(collector):
            torch.testing.assert_close(batch["action"], policy(batch["observation"]))
    assert collector.graphs.startswith("compiled as")


@only("single", "multi")
def test_a_recorded_policy_follows_updates(setup):
    policy = Constant(1)
    collector = setup(Counter, policy, cudagraph_policy="check")
    assert_follows_updates(setup, collector, policy)
    assert collector.graphs.startswith("captured")


class OneBatchSize(CudaGraphModule):
    """With no GPU, tensordict's module passes calls through. On one, it takes only the captured size."""

    def __call__(self, inputs):
        assert inputs.batch_size == (4,)
        return super().__call__(inputs)


@pytest.mark.filterwarnings("ignore:This module is instantiated", "ignore:replacing a worker")
def test_a_cuda_graph_module_gets_one_batch_size_from_its_trial_call_to_a_workers_restart(tmp_path):
    policy = OneBatchSize(TensorDictModule(Constant(7), ["observation"], ["action"]))
    env = partial(Faulty, "exit", once=tmp_path / "failed")
    with MultiSyncCollector(env, policy, num_envs=4, frames_per_batch=32, max_restarts=1) as collector:
        assert (next(collector)["action"] == 7).all()
        assert collector.stats()["worker_restarts"] == 1


def test_cudagraph_policy_without_a_gpu_policy_is_refused():
    with pytest.raises(ValueError, match="needs the policy on a GPU"):
        Collector(Counter, Constant(), frames_per_batch=4, cudagraph_policy=True)


@pytest.mark.cuda
@only("single", "multi")
@pytest.mark.parametrize("cudagraph_policy", [False, True])
def test_a_policy_on_the_gpu_is_shared_and_follows_updates(setup, cudagraph_policy):
    policy = Constant(1).cuda()
    collector = setup(Counter, policy, policy_device="cuda", cudagraph_policy=cudagraph_policy)
    assert_follows_updates(setup, collector, policy)
    assert collector.stats()["policy_copies"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize(("weights", "policy_device"), [("central", "cuda"), ("shared", "cpu")])
def test_workers_open_no_cuda_context_unless_their_policy_runs_there(weights, policy_device):
    class Telling(Counter):
        def has_context(self):
            return torch.cuda.is_initialized()

    options = {"weights": weights, "policy_device": policy_device, "device": "cuda"}
    with MultiSyncCollector(Telling, Constant().cuda(), frames_per_batch=8, **options) as collector:
        assert next(collector)["action"].is_cuda
        assert collector.call("has_context") == [False, False]
