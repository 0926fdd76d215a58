"""The life of one graph: a warm-up, two dry runs, the capture with its proof, and then replays."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from collectors.capture.proof import Snapshot
from collectors.capture.python_state import HELD_TENSORS, State, first_change
from collectors.capture.recorder import Outline, Recorder, Recording
from collectors.capture.replay import Backend, Replay, Trial, Work

EAGER_CALLS = 3
PROOFS = 3  # rounding can tip a comparison, such as a ReLU's, but hardly so often in a row
SHORT_LIFE, SHORT_LIVES = 256, 3  # work is given up once so many graphs in a row were outdated so soon
MANY_CHANGES = 32  # of Python state, each of which costs a dry run
LONGEST_UNCHECKED = 8192  # calls between dry runs, at which they cost under 1%
USERS_CODE = "something that a user's code has set"
WINDOW = 64  # a graph's calls between two looks at whether it is frequent enough to compile
RAREST_COMPILED = 8  # it must make at least one in this many of its executor's calls


class Owner(Protocol):
    """What a graph needs of its executor."""

    backend: Backend
    compiler: Backend | None
    calls: int  # of all its graphs, while it has a compiler
    device: torch.device
    state: State  # as of this call
    inputs_move: bool

    def read_state(self) -> State: ...

    def doubts_about_work(self) -> int: ...

    def is_too_large(self, calls: int) -> bool: ...

    def split(self, cause: str) -> None: ...

    def fail(self, cause: str) -> None: ...

    def drop_compiler(self, cause: str) -> None: ...


class Graph:
    """One function, at one shape of its inputs and in one phase."""

    def __init__(self, owner: Owner) -> None:
        self.replay: Replay | None = None
        self.is_too_rare = False  # to be worth a check, so its work runs as plain Python for now
        self._owner, self._state = owner, owner.state
        self._calls, self._next_check, self._changes = 0, 8, 0
        self._born, self._short_lives, self._failed_proofs = 0, 0, 0
        self._recording: Recording | None = None
        self._outline: list[Any] | None = None  # of the last dry run, if that followed a user's code
        self._outputs: Any = None
        self._unproven: Replay | None = None
        self._is_to_be_replaced = False
        self._doubts = owner.doubts_about_work()
        self._calls_since_doubt, self._is_in_doubt = 0, False

    @property
    def is_compiled(self) -> bool:
        """By an executor's `compiler`, in place of its first capture."""
        return False

    def step(self, work: Work) -> Any:
        """Does the work exactly once, by whichever means is due."""
        if self._waits_for_check():
            outputs = work()
            self._owner.is_too_large(0)  # If the work repeats a piece, that piece gets a graph of its own.
            return outputs
        self._calls += 1
        change = None if self._state is self._owner.state else self._change()
        self._changes += bool(change)
        if self._is_in_doubt:
            if self.replay and self._outline and not change and self._calls != self._next_check:
                return self._compare_outline(work)
            change, self._is_in_doubt = change or USERS_CODE, False
        if change or self._calls == self._next_check or self._calls - self._born <= EAGER_CALLS:
            return self._dry_run(work, change)
        if self.replay is None or self._is_to_be_replaced:
            return self._capture(work)
        self.replay.run()
        return self.replay.outputs

    def _waits_for_check(self) -> bool:
        """Whether this call runs as plain Python, because the graph is in doubt and too seldom used to check.

        The calls between the last two doubts are taken as a forecast of the calls until the next doubt.
        """
        least = self._owner.backend.calls_per_check
        if (doubts := self._owner.doubts_about_work()) != self._doubts:
            self.is_too_rare = self._calls_since_doubt < least and self._calls >= EAGER_CALLS
            self._doubts, self._calls_since_doubt, self._is_in_doubt = doubts, 0, True
        self._calls_since_doubt += 1
        if self.is_too_rare and self._calls_since_doubt > least:
            self.is_too_rare = False
        return self.is_too_rare

    def _compare_outline(self, work: Work) -> Any:
        """Does the work in Python. If it differs from the graph's, the doubt stays, and a dry run follows."""
        outputs = (outline := Outline()).run(work)
        if outline.steps == self._outline:
            self._is_in_doubt = False
        else:
            self._outline = None
        return outputs

    def _change(self) -> str | None:
        before, self._state = self._state, self._owner.state
        if self._recording and self._recording.has_dead_input:
            return "a tensor that it reads"
        return first_change(before, self._state)

    def _dry_run(self, work: Work, change: str | None) -> Any:
        """A recorded eager call. Comparing them finds changing Python values that `python_state` misses."""
        owner, recorder = self._owner, Recorder(self._owner.device, self._owner.is_too_large)
        if self._calls == self._next_check:
            self._next_check += min(self._calls * (owner.backend.recheck - 1), LONGEST_UNCHECKED)
        before = owner.read_state()
        outline = Outline() if self._doubts else None
        outputs = recorder.run(partial(outline.run, work) if outline else work)
        self._outline = outline.steps if outline else None
        if owner.is_too_large(len(recorder.recording.calls)) or self._calls == 1:  # the first may set up
            return outputs
        fault, difference = recorder.fault, None
        if self._recording:
            difference = recorder.recording.difference_from(self._recording)
            self._recording.input_tensors = recorder.recording.input_tensors
        if difference:
            fault = fault or (self._start_over(difference) if change else difference)
        changed = first_change(before, owner.read_state())
        if changed and changed.endswith(HELD_TENSORS):  # only a replay would leave them as they were
            owner.split(f"it puts new tensors in {changed}; write them in place instead")
        elif changed:
            fault = fault or f"it changes {changed} in Python; write a tensor in place instead"
        if self._changes > max(MANY_CHANGES, self._calls // 8):
            owner.split(f"{change} changes so often that checking a graph would cost more than it saves")
        if fault:
            owner.fail(fault)
        elif not (self.replay or self._unproven):
            self._recording, self._outputs = recorder.recording, outputs
        return outputs

    def _start_over(self, difference: str) -> str | None:
        """With this call as the first of two dry runs. Gives the fault, if that has happened too often."""
        self._short_lives = self._short_lives + 1 if self._calls - self._born < SHORT_LIFE else 0
        self.replay = self._unproven = None
        self._born, self._failed_proofs = self._calls - 2, 0
        return difference if self._short_lives >= SHORT_LIVES else None

    def _capture(self, work: Work) -> Any:
        return self._capture_with(self._owner.backend, work, self._owner.fail)

    def _capture_with(self, backend: Backend, work: Work, fail: Callable[[str], None]) -> Any:
        owner, recording, error = self._owner, self._recording, None
        assert recording is not None
        snapshot = None
        try:
            snapshot = Snapshot(recording, owner.device, owner.inputs_move)
            if self._unproven is None:
                self._unproven = backend.capture(Trial(work, recording, self._outputs, snapshot.restore))
            outputs, problem = snapshot.prove(self._unproven, work, backend.tolerance)
        except Exception as raised:  # the work's own error is raised again, by the eager call
            error = str(raised).partition("\n")[0] or repr(raised)
        # Outside the `except`, whose traceback holds the graph's memory and the activations.
        if error or not snapshot:
            self._unproven = None
            if snapshot:
                snapshot.restore()
            del snapshot
            fail(str(error))
            return work()
        if problem is None:
            self.replay, self._unproven = self._unproven, None
        elif not snapshot.was_disturbed:
            self._failed_proofs += 1
            if self._failed_proofs == PROOFS or backend.is_exact:
                fail(problem)
        return outputs


class CompiledIfFrequent(Graph):
    """It is captured as it is, and once it has proved to be a step that repeats, compiled.

    Torch's compiler takes many seconds for each graph, which a rare phase or shape would never win back.
    Calls are counted and not timed, so a seed gives the same run.
    """

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._compiled: Replay | None = None
        self._window_began = owner.calls

    @property
    def is_compiled(self) -> bool:
        return self.replay is not None and self.replay is self._compiled

    def step(self, work: Work) -> Any:
        owner = self._owner
        if self._calls and self._calls % WINDOW == 0:
            is_frequent = owner.calls - self._window_began <= WINDOW * RAREST_COMPILED
            self._is_to_be_replaced |= is_frequent and not self.is_compiled
            self._window_began = owner.calls
        owner.calls += 1
        return super().step(work)

    def _capture(self, work: Work) -> Any:
        owner, plain = self._owner, self.replay
        if plain is None or owner.compiler is None:
            return super()._capture(work)
        if self._unproven is None:
            self._failed_proofs = 0
        outputs = self._capture_with(owner.compiler, work, owner.drop_compiler)
        if self.replay is not plain:
            self._compiled, self._is_to_be_replaced = self.replay, False
        return outputs
