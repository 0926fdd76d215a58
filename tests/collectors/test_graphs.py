"""The mechanism itself. Each test that takes `graphs` runs on the recorder, and on a GPU if there is one."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from collectors.graphs import EAGER_CALLS, MAX_GRAPHS, CaptureError, Graphs
from collectors.runtime.recorder import Recorder

CPU = torch.device("cpu")


def split_rows(whole, count):
    return [(part, None) for part in whole[0].tensor_split(count)]


@pytest.fixture(
    params=[("check", "cpu"), pytest.param(("on", "cuda"), marks=pytest.mark.cuda)], ids=lambda p: p[0]
)
def graphs(request):
    return Graphs("the work", request.param[0], torch.device(request.param[1]))


def test_each_call_does_the_work_once_and_a_replay_runs_no_python(graphs):
    total, entered = torch.zeros((), device=graphs.device), []
    add = graphs.capture(lambda x: entered.append(1) or 2 * total.add_(x))
    assert [add(torch.full((), n, device=graphs.device)).item() for n in range(7)] == [
        0,
        2,
        6,
        12,
        20,
        30,
        42,
    ]
    assert len(entered) == EAGER_CALLS + 1
    assert str(graphs).startswith("captured as 1 ")


def test_replays_draw_the_random_numbers_that_eager_calls_do(graphs):
    def draw():
        return torch.randn(3, device=graphs.device)

    draws = []
    for function in (draw, graphs.capture(draw)):
        torch.manual_seed(0)
        draws.append([function().tolist() for _ in range(10)])
    assert draws[0] == draws[1]


def test_each_shape_structure_and_phase_has_its_own_graph(graphs):
    state = SimpleNamespace(sign=1)
    work = graphs.capture(lambda batch: state.sign * (batch["a"] - batch["b"]))
    for turn in range(60):
        state.sign, rows = (-1) ** turn, 1 + turn % 3
        entries = [("a", torch.full((rows,), turn)), ("b", torch.full((rows,), 1))][:: 1 if turn < 30 else -1]
        batch = TensorDict(dict(entries), [rows]).to(graphs.device)
        assert work(batch, phase=state.sign).tolist() == [state.sign * (turn - 1)] * rows
    assert str(graphs).startswith("captured as 12 ")


@pytest.mark.parametrize("eager", [False, True])
def test_parts_come_in_order_from_each_new_whole(graphs, eager):
    graphs = Graphs("the work", "off", graphs.device) if eager else graphs
    work = graphs.capture(lambda part: part[0].sum())
    for start in (0, 100, 200):
        whole = torch.arange(start, start + 6, device=graphs.device), None
        assert [call(None).item() - 2 * start for call in work.on_parts(whole, 3, split_rows)] == [1, 5, 9]


def test_work_inside_captured_work_is_part_of_its_graph(graphs):
    inner = graphs.capture(lambda x: x + 1)
    outer = graphs.capture(lambda x: inner(inner(x)))
    assert [outer(torch.full((), n, device=graphs.device)).item() for n in range(6)] == [2, 3, 4, 5, 6, 7]
    assert str(graphs).startswith("captured as 1 ")


def test_shapes_beyond_the_limit_run_eagerly(graphs):
    work, sizes = graphs.capture(torch.sum), range(1, MAX_GRAPHS + 5)
    assert [work(torch.ones(size, device=graphs.device)).item() for size in sizes] == list(sizes)
    assert len(work.cases) == MAX_GRAPHS


MISTAKES = {
    "s.x = s.x + 1": "bound anew",
    "s.n += 1; s.x.add_(s.n)": "a Python number changes",
    "s.n += 1; s.x[:1] = s.n": "differ from one call to the next",
    "s.n += 1; s.x[s.n % 2].add_(1)": "a Python number changes",
    "s.n += 1; s.n % 2 and s.x.add_(1)": "a Python branch",
    "s.x.add_(s.x.sum().item())": "reads a value back",
    "s.x.any() and s.x.add_(1)": "reads a value back",
    "s.x.add_(s.x[s.x > 1].sum())": "boolean index",
    "s.x[0] = 2.0": r"use x\[0\].fill_",
    "s.x.nonzero()": "reads a value back",
    "s.x.cpu().numpy()": "Tensor.cpu reads",
    "s.x.tolist()": "Tensor.tolist reads",
    "s.x.add_(torch.tensor([1.0, 2.0], device=s.x.device))": "host data",
    "s.x.add_(torch.tensor(1.0, device=s.x.device))": "use torch.full",
}


def mistaken(code, device):
    state = SimpleNamespace(x=torch.ones(2, device=device), n=0)
    return state, lambda: exec(code, {"s": state, "torch": torch})


@pytest.mark.parametrize("code", MISTAKES)
def test_what_a_graph_would_get_wrong_is_caught_before_any_capture(graphs, code):
    work = graphs.capture(mistaken(code, graphs.device)[1])
    with pytest.raises(CaptureError, match=MISTAKES[code]):
        [work() for _ in range(EAGER_CALLS)]


def test_a_read_is_named_by_its_file_and_line(graphs):
    work = graphs.capture(lambda x: x.item())
    work(torch.ones(1, device=graphs.device))
    with pytest.raises(CaptureError, match=r"test_graphs\.py:\d+"):
        work(torch.ones(1, device=graphs.device))


@pytest.mark.parametrize(
    ("code", "sound"),
    [
        ("s.x[:1] = 2.0; s.x.mul_(torch.scalar_tensor(3.0))", True),
        ("s.x.mul_(s.on_host)", False),
        ("s.on_host.add_(1)", False),
        ("s.x.mul_(torch.rand(()))", False),
        ("s.x.add_(torch.arange(2).to(s.x.device))", False),
    ],
)
def test_the_dry_run_on_a_device_allows_the_host_nothing_but_constants(code, sound):
    recorder, (state, work) = Recorder(torch.device("meta")), mistaken(code, "meta")
    state.on_host = torch.ones(())
    recorder.run(work)
    assert recorder.fault is None if sound else "not on meta" in recorder.fault


class NoData(TorchDispatchMode):
    """Lets a tensor that has no values be copied to the host."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return args[0] if operation is torch.ops.aten.copy_.default else operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("code", "sound"),
    [
        ("s.pinned.to('meta', non_blocking=True, copy=True)", True),
        ("s.x.copy_(s.pinned, non_blocking=True)", True),
        ("s.pinned.copy_(s.x, non_blocking=True)", True),
        ("s.pinned.to('meta')", False),
        ("s.pinned.copy_(s.x)", False),
        ("s.pageable.to('meta', non_blocking=True)", False),
        ("s.pageable.copy_(s.x, non_blocking=True)", False),
        ("s.pinned.copy_(s.pageable, non_blocking=True)", False),
        ("s.pinned.to(torch.int8, non_blocking=True)", False),
    ],
)
def test_the_dry_run_on_a_device_allows_only_queued_copies_of_pinned_memory(code, sound, monkeypatch):
    recorder, (state, work) = Recorder(torch.device("meta")), mistaken(code, "meta")
    state.pinned, state.pageable = torch.ones(2), torch.ones(2)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is state.pinned)
    with NoData():
        recorder.run(work)
    assert recorder.fault is None if sound else "not on meta" in recorder.fault


def test_check_finds_a_python_number_that_changes_only_after_the_capture():
    state, x = SimpleNamespace(rate=1.0), torch.ones(1)
    work = Graphs("the work", "check", CPU).capture(lambda: x * state.rate)
    assert [work().item() for _ in range(10)] == [1] * 10
    state.rate = 0.5
    with pytest.raises(CaptureError, match="a Python number changes"):
        [work() for _ in range(6)]


@pytest.mark.cuda
@pytest.mark.parametrize("code", [*MISTAKES, "torch.cuda.synchronize(); s.x.add_(torch.rand_like(s.x) < 2)"])
def test_under_auto_a_failure_is_one_warning_and_changes_no_result(code):
    graphs = Graphs("the work", "auto", torch.device("cuda"))
    (state, work), (expected, eager) = mistaken(code, "cuda"), mistaken(code, "cuda")
    captured = graphs.capture(work)
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(8):
            captured(), eager()
    assert sum("goes on eagerly" in str(warning.message) for warning in warned) == 1
    assert state.x.tolist() == expected.x.tolist()


def test_with_no_gpu_auto_is_eager_and_on_is_refused():
    assert str(Graphs("the work", "auto", CPU)) == "eager (it runs on cpu, and CUDA graphs need a GPU)"
    with pytest.raises(CaptureError, match="graphs=on, but the work cannot be captured: it runs on cpu"):
        Graphs("the work", "on", CPU)
