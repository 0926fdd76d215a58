"""`compile_policy` and `cudagraph_policy`: an actor whose steps go through an executor."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch

from collectors.batches.arrays import Arrays
from collectors.batches.layout import Key
from collectors.capture.consent import modules_of, opts_in, why_not_capturable
from collectors.capture.executor import Executor
from collectors.policy.actor import PolicyActor, PolicySpec
from collectors.policy.calling import Flat
from collectors.policy.staging import StagedStep
from collectors.policy.tensors import weights_of
from collectors.runtime.devices import CPU
from collectors.runtime.seeding import SeparateGpuState

ACTING_PRIORITY = -1  # its short kernels go before those of an update


def actor_for(policy: Any, device: torch.device, spec: PolicySpec, rows: int | None = None) -> PolicyActor:
    kind = CapturedActor if spec.graphs != "off" or spec.compile_policy else PolicyActor
    return kind(policy, device, spec, rows)


class CapturedActor(PolicyActor):
    def __init__(self, policy: Any, device: torch.device, spec: PolicySpec, rows: int | None = None) -> None:
        super().__init__(policy, device, spec, rows)
        self.executor = Executor("the policy", device, "off")  # for the trial call
        self.phase: Hashable = None
        self.env_layers: Mapping[str, object] = {}  # once a graph holds the env too
        self._gpu_state: AbstractContextManager[Any] = nullcontext()

    def prepare(self, outputs: list[Key], arrays: Arrays) -> Self:
        super().prepare(outputs, arrays)
        asked, graphs = self.policy_spec.compile_policy, self.policy_spec.graphs
        forced = bool(why_not_capturable(modules_of(self.policy, "policy")))
        native = asked is True and self.device == CPU and not forced
        if asked and not native:  # torch's compiler watches Python state itself, and takes arguments
            self._function = torch.compile(self._function, **(asked if isinstance(asked, Mapping) else {}))
        compile = "default" if native else "off"
        options: dict[str, Any] = {"owners": self._owners, "trusted": forced, "priority": ACTING_PRIORITY}
        self.executor = Executor("the policy", self.device, graphs, compile, **options)
        self.is_staged |= native and arrays.device is None
        if not (self.is_staged or self.executor.eager_because):
            captured = self.executor.capture(partial(self._recorded_outputs, self._function))
            self._function = lambda inputs: captured(inputs, phase=self.phase)
        return self

    def _owners(self) -> dict[str, object]:
        modules = modules_of(self.policy, "policy") if isinstance(self.policy, torch.nn.Module) else {}
        return modules | {name: layer for name, layer in self.env_layers.items() if opts_in(layer)}

    def _recorded_outputs(self, function: Callable[[Flat], Flat], inputs: Flat) -> Flat:
        """A graph keeps what its work returns, so that should be no more than is recorded."""
        given = function(inputs)
        return {key: given.get(key) for key in self.outputs}

    def _launcher(self, step: StagedStep) -> Callable[[], Any]:
        launch = self.executor.capture(step).without_inputs()
        return lambda: launch(self.phase)

    def seed(self, seed: int | None) -> None:
        super().seed(seed)
        if seed is not None and self.device.type == "cuda" and not self.executor.eager_because:
            self._gpu_state = SeparateGpuState(self.device)
        # A CUDA graph draws from the state that it was captured with, and the envs may be new.
        self.executor.forget()

    @property
    def graphs(self) -> str | None:
        return None if self.executor.eager_because == "graphs=off" else str(self.executor)

    @contextmanager
    def acting(self) -> Iterator[None]:
        # A snapshot moves the weights between a few places, and each place needs a graph. So does `eval()`.
        places = tuple(weight.data_ptr() for weight in weights_of(self.policy).values())
        modes = tuple(getattr(x, "training", None) for x in modules_of(self.policy, "policy").values())
        self.phase = repr((places, modes))  # text keeps its hash
        with self._gpu_state, super().acting(), self.executor.running():
            yield
