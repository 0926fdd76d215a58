"""Repeated work, captured once as a CUDA graph and then replayed.

Work is a function of tensors that reads no value back and keeps its state in tensors, written in place. Its
first calls are real, eager steps: two dry runs that look for what a graph would get wrong, between two
warm-ups. The next is captured. With graphs off, the same function is simply called.
"""

from __future__ import annotations

import functools
import gc
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten  # which knows TensorDicts

from collectors.errors import OnecopyError
from collectors.runtime.checks import require_one_of
from collectors.runtime.recorder import Recorder

MODES = ("auto", "on", "off", "check")
EAGER_CALLS = 4
MAX_GRAPHS = 64  # for one function; further shapes and phases run eagerly
# Torch deals out 32 streams of each priority in turn. With a priority of its own, acting never gets the
# stream, and so the cuBLAS workspace, of an update that is running. Its short kernels also go first.
ACTING_PRIORITY = -1

Work = Callable[[], Any]


class CaptureError(OnecopyError, RuntimeError):
    """Work that had to be captured cannot be."""


class Graphs:
    """Whether one owner's functions are captured. They all are, or from the first failure on, none.

    `mode` is `auto` (on for CUDA; a failure is a warning), `on` (a failure is an error), `off`, or `check`,
    which replays recorded operations on any device, by a CUDA graph's rules. `python_state` gives the Python
    values that the work could read or change, as a replay would not. `priority` is that of its CUDA streams.
    """

    def __init__(
        self,
        name: str,
        mode: str,
        device: torch.device,
        python_state: Callable[[], Mapping[str, Any]] = dict,
        priority: int = 0,
    ) -> None:
        require_one_of("graphs", mode, MODES)
        self.name, self.mode, self.device, self.python_state = name, mode, device, python_state
        self.priority = priority
        self.eager_because: str | None = "graphs=off" if mode == "off" else None
        self.strict = mode in ("on", "check")
        self.functions: list[Captured] = []
        self.in_work = False
        self.state_at_call: Mapping[str, Any] = {}
        self.state_is_steady = False
        if mode in ("auto", "on") and device.type != "cuda":
            self.run_eagerly(f"it runs on {device.type}, and CUDA graphs need a GPU")

    @property
    def ready_to_replay(self) -> bool:
        """False inside captured work, where a call is part of the graph that is already under way."""
        return not (self.eager_because or self.in_work)

    def capture(self, function: Callable[..., Any]) -> Captured:
        self.functions.append(Captured(self, function))
        return self.functions[-1]

    @contextmanager
    def steady_state(self) -> Iterator[None]:
        """For many short calls with none of the owner's code between them: Python state is read only once."""
        self.state_at_call, self.state_is_steady = self.python_state(), True
        try:
            yield
        finally:
            self.state_is_steady = False

    def run_eagerly(self, cause: str) -> None:
        """For work that is not meant to be captured."""
        if self.mode == "on":
            raise CaptureError(f"graphs=on, but {self.name} cannot be captured: {cause}; or use graphs=auto")
        self.eager_because = self.eager_because or cause
        self.forget()

    def fail(self, cause: str) -> None:
        """For work that was meant to be captured, and cannot be."""
        if self.strict:
            raise CaptureError(f"a CUDA graph of {self.name} would not be right: {cause}")
        self.run_eagerly(cause)
        warnings.warn(f"{self.name} goes on eagerly, as it cannot be captured: {cause}", stacklevel=2)

    def forget(self) -> None:
        """Capture anew, as is needed once a tensor that the work uses has been replaced."""
        for function in self.functions:
            function.cases.clear()

    def __str__(self) -> str:
        if self.eager_because:
            return f"eager ({self.eager_because})"
        kind = "recorded graph" if self.mode == "check" else "CUDA graph"
        count = sum(case.replay is not None for one in self.functions for case in one.cases.values())
        if not count:
            return f"to be captured as {kind}s after {EAGER_CALLS} eager calls"
        return f"captured as {count} {kind}{'s' * (count > 1)}"


@dataclass(eq=False)
class _FixedInputs:
    signature: Any
    spec: Any
    leaves: list[Any]
    cursor: Tensor  # the part that `on_parts` has reached

    def nest(self) -> Any:
        """In new containers each time, since the work may add to them."""
        return tree_unflatten(self.leaves, self.spec)


class Captured:
    """Call it as you would the function. What it returns is overwritten by the next call.

    Inputs are tensors in any nest of tuples, dicts and TensorDicts, and are copied to where the graph reads.
    `phase` names all that the function's Python branches depend on, and each phase gets a graph of its own.
    """

    def __init__(self, graphs: Graphs, function: Callable[..., Any]) -> None:
        self._graphs, self._function = graphs, function
        self._inputs: list[_FixedInputs] = []
        self.cases: dict[Hashable, Graph] = {}

    def __call__(self, *inputs: Any, phase: Hashable = None) -> Any:
        if (fixed := self._fix(inputs)) is None:
            return self._function(*inputs)
        return self._run(fixed, lambda: self._function(*fixed.nest()), phase)

    def on_parts(
        self, whole: Any, count: int, split: Callable[[Any, int], Any]
    ) -> Iterator[Callable[..., Any]]:
        """For each of `count` equal parts of the rows of `whole`, a call that takes only the phase.

        A graph picks its own part, so that each call is one launch. Eager calls get views from `split`.
        """
        if (fixed := self._fix(whole, count)) is None:
            return (lambda _, part=part: self._function(part) for part in split(whole, count))
        cursor = fixed.cursor.zero_()

        def pick(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (count, -1)).index_select(0, cursor)[0]

        def work() -> Any:
            part = tree_map_only(Tensor, pick, fixed.nest())
            cursor.add_(1)
            return self._function(part)

        return itertools.repeat(functools.partial(self._run, fixed, work), count)

    def _fix(self, inputs: Any, count: int = 1) -> _FixedInputs | None:
        """The inputs, copied to their fixed place; None if this call is to be eager."""
        if not self._graphs.ready_to_replay:
            return None
        if not self._graphs.state_is_steady:
            self._graphs.state_at_call = self._graphs.python_state()
        leaves, spec = tree_flatten(inputs)
        signature = count, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        for fixed in self._inputs:
            if fixed.signature == signature and fixed.spec == spec:
                _copy(fixed.leaves, leaves)
                return fixed
        if len(self._inputs) == MAX_GRAPHS:
            return None
        copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        cursor = torch.zeros(1, dtype=torch.int64, device=self._graphs.device)
        self._inputs.append(_FixedInputs(signature, spec, copies, cursor))
        return self._inputs[-1]

    def _run(self, fixed: _FixedInputs, work: Work, phase: Hashable) -> Any:
        graphs, case = self._graphs, (fixed, phase)
        if graphs.eager_because or (case not in self.cases and len(self.cases) == MAX_GRAPHS):
            return work()
        if case not in self.cases:
            self.cases[case] = (RecordedGraph if graphs.mode == "check" else CudaGraph)(graphs)
        graphs.in_work = True
        try:
            return self.cases[case].step(work)
        finally:
            graphs.in_work = False


def _copy(targets: list[Any], sources: list[Any]) -> None:
    """One launch for each dtype, where `copy_` would take one for each of a batch's dozen entries."""
    for dtype in {target.dtype for target in targets if isinstance(target, Tensor)}:
        chosen = [index for index, target in enumerate(targets) if getattr(target, "dtype", None) is dtype]
        torch._foreach_copy_([targets[index] for index in chosen], [sources[index] for index in chosen])


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    return {name for name in {**before, **after} if before.get(name) != after.get(name)}


class Graph:
    """One function, at one shape of its inputs and in one phase."""

    def __init__(self, graphs: Graphs) -> None:
        self.replay: Work | None = None
        self._graphs, self._calls = graphs, 0
        self._outputs: Any = None
        self._last_dry_run: Recorder | None = None
        self._state, self._tried = graphs.state_at_call, set[str]()

    def step(self, work: Work) -> Any:
        """Does the work exactly once, by whichever means is due."""
        self._calls += 1
        if self._calls in (1, EAGER_CALLS):  # dry runs pass the compiler by, and it must not meet a capture
            with self._own_stream():
                return work()
        if self._calls < EAGER_CALLS or self._in_doubt():
            with self._own_stream():
                return self._dry_run(work, Recorder(self._graphs.device))
        if self.replay is None:
            return self._capture(work)
        self.replay()
        return self._outputs

    def _capture(self, work: Work) -> Any:
        raise NotImplementedError

    def _own_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _in_doubt(self) -> bool:
        """When a Python value first changes between calls, a dry run shows whether the work reads it."""
        if self._state is self._graphs.state_at_call:
            return False
        untried = _changed(self._state, self._graphs.state_at_call) - self._tried
        self._state, self._tried = self._graphs.state_at_call, self._tried | untried
        return bool(untried)

    def _dry_run(self, work: Work, recorder: Recorder) -> Any:
        before = self._graphs.python_state()
        outputs = recorder.run(work)
        fault = recorder.fault
        if self._last_dry_run:
            fault = fault or recorder.difference_from(self._last_dry_run)
        else:
            self._state = self._graphs.state_at_call
        if changed := _changed(before, self._graphs.python_state()):
            fault = fault or f"it changes {min(changed)} in Python; write a tensor in place instead"
        self._last_dry_run = recorder
        if fault:
            self._graphs.fail(fault)
        return outputs


class CudaGraph(Graph):
    def __init__(self, graphs: Graphs) -> None:
        super().__init__(graphs)
        self._stream = torch.cuda.Stream(graphs.device, graphs.priority)  # with its own cuBLAS workspace

    def _capture(self, work: Work) -> Any:
        gc.collect()  # or an earlier run's graphs might be destroyed in mid-capture, which CUDA forbids
        generator = torch.cuda.default_generators[self._stream.device.index]
        graph, random_state = torch.cuda.CUDAGraph(), generator.clone_state()
        try:
            with self._own_stream(), torch.cuda.graph(graph, stream=self._stream):
                self._outputs = work()
        except RuntimeError as error:
            generator.graphsafe_set_state(random_state)  # a failed capture leaves the one in use unusable
            self._graphs.fail(str(error.__context__ or error).partition("\n")[0])
            return work()
        self.replay = graph.replay
        graph.replay()
        return self._outputs

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            yield
        caller.wait_stream(self._stream)


class RecordedGraph(Graph):
    """`graphs=check`."""

    def _capture(self, work: Work) -> Any:
        recorder = Recorder(self._graphs.device, for_replay=True)
        self._outputs, self.replay = self._dry_run(work, recorder), recorder.replay
        return self._outputs

    def _in_doubt(self) -> bool:
        """Calls 8, 16, 32, ... are dry runs too, for Python values that `python_state` does not show."""
        return super()._in_doubt() or self._calls.bit_count() == 1
