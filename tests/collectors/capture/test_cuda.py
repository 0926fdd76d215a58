"""The CUDA code on a stand-in GPU, which raises wherever two streams are not in order."""

import gc

import pytest
import torch
from torch import nn

from collectors import Collector
from collectors.capture import cuda, fused
from collectors.capture.executor import Executor
from collectors.envs.tensor_pendulum import TensorPendulum
from collectors.workers.schedulers import SecondStreamScheduler
from tests.stand_in_gpu import GPU, RaceError, Stream


def adding(graphs):
    total = torch.zeros((), device=GPU)
    add = graphs.capture(lambda: total.add_(1) + 0)
    return lambda calls: [add().item() for _ in range(calls)]


def test_the_stand_in_notices_a_graph_that_is_captured_out_of_order(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
    with pytest.raises(RaceError):
        adding(Executor("the work", GPU))(4)


@pytest.mark.slow
def test_no_two_live_graphs_share_a_stream_however_many_others_have_been_made(stand_in_gpu):
    first, second = (adding(Executor(name, GPU, "on")) for name in ("one", "another"))
    first(4)
    for _ in range(cuda.POOLED_STREAMS - 1):
        torch.cuda.Stream(GPU)
    second(4)
    assert len({graph.stream for graph in stand_in_gpu.graphs}) == 2


def test_with_no_stream_left_the_work_goes_on_eagerly(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)  # which takes a while
    holders, warned = [nn.Identity() for _ in range(cuda.POOLED_STREAMS)], []
    assert len({cuda.lease_stream(holder, GPU, 0) for holder in holders}) == len(holders)
    assert adding(Executor("the work", GPU, warn=warned.append))(6) == [1, 2, 3, 4, 5, 6]
    assert ["belongs to another graph" in warning for warning in warned] == [True]
    del holders[0]
    assert adding(Executor("the work", GPU, "on"))(4) == [1, 2, 3, 4]


@pytest.mark.parametrize("during", ["the capture", "the proof"])
@pytest.mark.slow
def test_a_graph_that_runs_out_of_memory_is_freed_before_the_eager_retry(stand_in_gpu, during):
    total, warned = torch.zeros((), device=GPU), []

    def work():
        total.add_(1)
        if stand_in_gpu.capturing or (during == "the proof" and stand_in_gpu.replays and stand_in_gpu.graphs):
            if during == "the proof" and stand_in_gpu.capturing:
                return total + 0
            raise torch.OutOfMemoryError("CUDA out of memory\nTried to allocate 2 GiB")
        assert not (warned and stand_in_gpu.graphs)
        return total + 0

    captured = Executor("the work", GPU, warn=warned.append).capture(work)
    gc.disable()
    try:
        assert [captured().item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    finally:
        gc.enable()
    assert warned == ["the work goes on eagerly, as it cannot be captured: CUDA out of memory"]
    assert stand_in_gpu.stream is stand_in_gpu.default_stream


@pytest.mark.parametrize(
    ("graphs", "said"), [("on", "compiled, and captured as 1"), ("off", "compiled as 1")]
)
def test_compile_puts_torchs_compiler_inside_the_graph(stand_in_gpu, monkeypatch, graphs, said):
    """The compiler itself cannot take the stand-in's tensors, and is tested on the CPU."""
    given = []
    monkeypatch.setattr(fused, "fused", lambda trial: given.append(trial) or trial.work)
    executor = Executor("the work", GPU, graphs, "default")
    assert adding(executor)(6) == [1, 2, 3, 4, 5, 6]
    assert (len(given), str(executor)[: len(said)]) == (1, said)


class Simulator(TensorPendulum):
    """Like Warp's, its kernels run on the default stream, whichever is torch's current one."""

    gpu = None

    def step(self, actions):
        with torch.cuda.stream(self.gpu.default_stream):
            return super().step(actions)


def overlapping(env, mode="on"):
    """Each batch's actions, while an update that is never waited for changes the weights."""
    torch.manual_seed(0)
    policy, actions = nn.Linear(3, 1).to(GPU), []
    options = {"frames_per_batch": 4, "seed": 0, "cudagraph_policy": mode, "storing_device": GPU}
    options |= {"num_envs": 2} if isinstance(env, str) else {}
    with Collector(env, policy, overlap=True, **options) as collector:
        for turn in range(7):
            batch = next(collector)
            policy.bias.detach().add_(batch["next", "reward"].mean() / 10)
            collector.update_policy_weights_()
            actions.append(batch["action"].clone())
            if turn == 4:
                collector.call("np_random_seed")
    return torch.stack(actions).tolist()


@pytest.mark.parametrize("kind", ["tensors", "arrays"])
@pytest.mark.slow
def test_overlap_acts_on_a_second_stream_in_order_with_the_update(stand_in_gpu, kind):
    def env():
        return TensorPendulum(2, GPU) if kind == "tensors" else "Pendulum-v1"

    assert overlapping(env()) == overlapping(env(), "off")
    assert set(stand_in_gpu.replays) - {stand_in_gpu.default_stream}


@pytest.mark.slow
def test_the_stand_in_notices_an_overlap_whose_streams_are_not_joined(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(SecondStreamScheduler, "_join_streams", lambda _: None)
    with pytest.raises(RaceError):
        overlapping(TensorPendulum(2, GPU))


def test_a_simulator_steps_on_the_stream_that_it_expects(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(Simulator, "gpu", stand_in_gpu)
    assert overlapping(Simulator(2, GPU)) == overlapping(TensorPendulum(2, GPU))
    monkeypatch.setattr(Simulator, "capturable", True, raising=False)  # a false promise to follow torch's
    with pytest.raises(RaceError):
        overlapping(Simulator(2, GPU), "off")
