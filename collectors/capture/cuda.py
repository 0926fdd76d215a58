"""The back end for a GPU, where a replay is one launch of a CUDA graph."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from collectors.capture.replay import CALLS_PER_CHECK, Backend, CaptureError, Replay, Trial

POOLED_STREAMS = 32  # torch has this many of each priority, and hands them out in turn
_holders = weakref.WeakValueDictionary[torch.cuda.Stream, object]()


def lease_stream(holder: object, device: torch.device, priority: int) -> torch.cuda.Stream:
    """One that nothing else here has while `holder` lives.

    Graphs that were captured on one stream share a cuBLAS workspace, and corrupt each other if run at once.
    """
    for _ in range(POOLED_STREAMS):
        if (stream := torch.cuda.Stream(device, priority)) not in _holders:
            _holders[stream] = holder
            return stream
    raise CaptureError(f"each of torch's {POOLED_STREAMS} CUDA streams belongs to another graph")


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """After all that the caller has queued, and before all that it queues later, even if the work fails."""
    callers = torch.cuda.current_stream(stream.device)
    stream.wait_stream(callers)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        callers.wait_stream(stream)


class CudaGraphs(Backend):
    done, pending, recheck = "captured as {} CUDA graph", "to be captured as CUDA graphs", 8
    calls_per_check = CALLS_PER_CHECK
    is_exact = False  # some kernels add up in no fixed order

    def __init__(self, device: torch.device, priority: int) -> None:
        self._device, self._priority = device, priority

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """An executor runs its graphs one after another, so they can all be captured on one stream."""
        return lease_stream(self, self._device, self._priority)

    def capture(self, trial: Trial) -> Replay:
        gc.collect()  # this frees old streams, and old graphs, which CUDA forbids destroying in mid-capture
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        generator = torch.cuda.default_generators[stream.device.index]
        with on_stream(stream):
            trial.work()  # cuBLAS sets up its workspace, and `torch.compile` does what dry runs put off
            trial.undo()
            random_state = generator.clone_state()
            try:
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs = trial.work()
            except RuntimeError as error:
                generator.graphsafe_set_state(random_state)  # a failed capture leaves the one in use unusable
                raise CaptureError(str(error.__context__ or error)) from None
        return Replay(graph.replay, outputs)
