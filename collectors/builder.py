"""Puts a collector together: envs first, then the policy, then memory that fits both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from tensordict.nn import CudaGraphModule

from collectors.batches import layout as keys
from collectors.batches.arrays import HostArrays
from collectors.batches.frames import FrameMemory, indexable, new_frames, no_frames
from collectors.batches.layout import BOOKKEEPING, BatchLayout, Field, Key, as_key, nest, successor
from collectors.batches.pools import MAX_LEASES, DevicePool, Pool, PrivatePool, SharedPool
from collectors.envs.interface import info_defaults
from collectors.envs.source import EnvSource
from collectors.errors import InputError, PolicyError, SetupError
from collectors.inference.central import InferenceServer
from collectors.options import Options
from collectors.policy.actor import PolicyActor, PolicySpec
from collectors.policy.calling import is_trusted
from collectors.policy.copy_rule import PlacedPolicy, build, home_of, place
from collectors.policy.probing import field_of, probe
from collectors.policy.staging import is_staged
from collectors.policy.tensors import match_weights, unsaved_buffers, weights_of
from collectors.rollout import RolloutSettings
from collectors.runtime.checks import divide, require
from collectors.runtime.devices import CPU, DeviceLike, resolve_device
from collectors.runtime.seeding import Seeds
from collectors.runtime.shared_memory import require_memory
from collectors.weights.delayed import DelayedWeights
from collectors.weights.interface import WeightPlan, WeightStrategy
from collectors.weights.shared import InProcessWeights, SharedWeights
from collectors.weights.snapshot import SnapshotWeights
from collectors.workers.messages import RolloutSpec, WorkerInfo, WorkerSpec
from collectors.workers.schedulers import (
    AsyncScheduler,
    PrefetchScheduler,
    Scheduler,
    SecondStreamScheduler,
    SyncScheduler,
)
from collectors.workers.shared_frames import SharedFrames
from collectors.workers.supervisor import WorkerSupervisor

STRATEGIES: dict[str, Callable[[WeightPlan], WeightStrategy]] = {
    "shared": lambda plan: InProcessWeights(plan) if plan.in_process else SharedWeights(plan),
    "snapshot": SnapshotWeights,
    "central": InProcessWeights,  # the policy runs in this process, so no weights travel
    "copy": partial(SnapshotWeights, private=True),
}


@dataclass(frozen=True)
class CollectorSpec:
    """What sets one collector class apart, besides where its workers run."""

    name: str
    allowed: Sequence[str]  # values of `weights`; `auto` is usually the first
    backlog: int | None = None  # None for a synchronous collector
    strategies: Mapping[str, Callable[[WeightPlan], WeightStrategy]] = field(default_factory=STRATEGIES.copy)
    together: bool = True  # a batch holds every env, and not one worker's
    in_worker: Callable[[DeviceLike], torch.device] = resolve_device  # a device, as a worker names it


@dataclass(frozen=True)
class Pipeline:
    """What a running collector works with."""

    scheduler: Scheduler
    strategy: WeightStrategy
    server: InferenceServer | None
    pool: Pool
    layout: BatchLayout
    has_weights: bool
    optional_weights: set[str]  # buffers that a state dict leaves out


class Builder:
    """Builds `pipeline`, and is then dropped. Cheap checks come first, so most mistakes start no process."""

    def __init__(
        self, env: Any, policy: Any, options: Options, spec: CollectorSpec, supervisor: WorkerSupervisor
    ) -> None:
        self._options, self._spec, self._supervisor = options, spec, supervisor
        backend = supervisor.backend
        factory = options.policy_factory
        if options.overlap and spec.backlog is not None:
            raise InputError(f"an asynchronous {spec.name} collects ahead already; leave out overlap=True")
        itself = () if options.overlap else ("auto", "shared")
        acts_here = options.weights in (itself if backend.in_process else ("central",))
        self._workers_build = factory is not None and not acts_here
        self._allowed = self._allowed_strategies(policy)
        self._devices = self._policy_devices()
        storing_device = options.device if options.storing_device is None else options.storing_device
        self.storing_device = None if storing_device is None else resolve_device(storing_device)
        source = EnvSource.of(env, options.num_envs, backend.size, backend.in_process)
        if source.per_worker is not None and not source.kind.has_agents:
            self._batch_size(source.per_worker)
        if policy is not None and not callable(policy):
            raise PolicyError(f"a policy must be a module, a function or None, not {type(policy).__name__}")

        state = {
            as_key(k): torch.as_tensor(v).detach().cpu() for k, v in (options.policy_state or {}).items()
        }
        self._rules = RolloutSettings(
            state,
            info_defaults(options.info_keys),
            options.episode_cap,
            options.reset_at_each_iter,
            success_at_every_step=options.record_success == "every_step",
        )
        self._envs = self._open_envs(source)
        self.num_envs, self.agents = self._envs[0].envs * backend.size, self._envs[0].agents
        outputs = self._place_policy(policy)
        self._make_pool(outputs)
        self.pipeline = self._attach([*outputs, *map(successor, state)])

    def _allowed_strategies(self, policy: Any) -> list[str]:
        allowed, setup = list(self._spec.allowed), self._spec.name
        if self._options.overlap:
            if self._options.weights == "shared":
                raise InputError(
                    "weights=shared cannot overlap, as the update would change the weights in mid-rollout; "
                    "use weights=auto, or turn overlap off"
                )
            if isinstance(policy, CudaGraphModule):
                raise PolicyError("a CudaGraphModule is never copied, so overlap needs policy_factory")
            allowed = [name for name in allowed if name != "shared"]
        if self._workers_build:  # the learner's storage is not the policy that acts, so it cannot be shared
            allowed, setup = [name for name in allowed if name != "shared"], f"{setup} with policy_factory"
        elif isinstance(policy, CudaGraphModule):
            itself = "shared" if self._supervisor.backend.in_process else "central"
            allowed, setup = [name for name in allowed if name == itself], f"{setup} with a CudaGraphModule"
            if not allowed:
                raise PolicyError(
                    f"a CudaGraphModule is never copied, so {self._spec.name} needs policy_factory"
                )
        name = self._options.weights
        problem = f"makes no sense for {setup}" if name in STRATEGIES else "is not a strategy"
        require("weights", name, name in ("auto", *allowed), ", ".join(["auto", *allowed]), problem)
        return allowed

    def _policy_devices(self) -> list[torch.device | None]:
        options, workers = self._options, self._supervisor.backend.size
        given = options.device if options.policy_device is None else options.policy_device
        names = (
            list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given] * workers
        )
        if len(names) != workers:
            raise InputError(f"policy_device lists {len(names)} devices for {workers} workers; give one each")
        return [None if name is None else self._spec.in_worker(name) for name in names]

    def _batch_size(self, envs_per_worker: int, agents: int = 0) -> tuple[int, int]:
        together = self._spec.together
        envs = envs_per_worker * (self._supervisor.backend.size if together else 1)
        by_name = "num_envs" if together else "envs per worker"
        if agents:
            by_name = f"{envs // agents} {'envs' if together else by_name} * {agents} agents"
        return envs, divide("frames_per_batch", self._options.frames_per_batch, by_name, envs)

    def _open_envs(self, source: EnvSource) -> list[WorkerInfo]:
        options, rules, workers = self._options, self._rules, self._supervisor.backend.size
        policy_spec = PolicySpec(
            rules.state,
            options.trust_policy,
            options.exploration,
            options.compile_policy,
            options.graphs,
        )
        factory = options.policy_factory if self._workers_build else None
        described = self._supervisor.open(
            [
                WorkerSpec(
                    worker, workers, source, rules, policy_spec, Seeds(options.seed), 0, factory, device
                )
                for worker, device in enumerate(self._devices)
            ]
        )
        shapes = [(d.envs, d.policy_spec.observations, d.policy_spec.actions, d.fields) for d in described]
        for worker, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise SetupError(f"worker {worker}'s envs differ from worker 0's: {shape} and {shapes[0]}")
        found = described[0].env_device
        if options.env_device is not None and found not in (None, resolve_device(options.env_device)):
            raise SetupError(
                f"env_device={options.env_device}, but the env's tensors are on {found}; build it there"
            )
        return described

    def _place_policy(self, policy: Any) -> dict[Key, Field]:
        """Apply the copy rule, try the policy, and set the strategy up. Returns its other outputs."""
        options, first, counters = self._options, self._envs[0], self._supervisor.counters
        in_process = self._supervisor.backend.in_process
        self._actors: dict[PlacedPolicy, PolicyActor] = {}
        if first.built is not None:
            self.placed = [PlacedPolicy(None, d.built.device) for d in self._envs if d.built]
            outputs, weights, self.optional_weights = (
                first.built.outputs,
                first.built.weights,
                first.built.unsaved_buffers,
            )
        else:
            if options.policy_factory:
                built = {
                    device: build(options.policy_factory, device) for device in dict.fromkeys(self._devices)
                }
                self.placed = [built[device] for device in self._devices]
            else:
                devices = [device or home_of(policy) for device in self._devices]
                # A GPU that only another machine has is no place for the trial call.
                gpus = torch.cuda.device_count()
                here = [None if d and d.type == "cuda" and d.index >= gpus else d for d in self._devices]
                apart = options.overlap and self._strategy_name(devices) == "central"
                trusted = is_trusted(policy, options.trust_policy)
                self.placed = place(policy, here, trusted, counters, apart)
            acting = self.placed[0]
            # The trial call, and a rollout for a replaced worker, are for one worker's envs alone.
            rows = self.num_envs if isinstance(acting.policy, CudaGraphModule) else None
            self._actors = {
                p: PolicyActor(p.policy, p.device, first.policy_spec, rows)
                for p in self.placed
                if p.policy is not None
            }
            outputs = probe(self._actors[acting], first.observation) if self._actors else {}
            weights, self.optional_weights = weights_of(acting.policy), unsaved_buffers(acting.policy)
            wanted = [
                d or self._spec.in_worker(p.device) for d, p in zip(self._devices, self.placed, strict=True)
            ]
            self.placed = [
                p if p.device == d else replace(p, device=d) for d, p in zip(wanted, self.placed, strict=True)
            ]
        if options.graphs in ("auto", "on") and any(placed.device.type != "cuda" for placed in self.placed):
            raise InputError(
                f"cudagraph_policy needs the policy on a GPU, but it is on {self.placed[0].device}; "
                "use policy_device=cuda, or leave cudagraph_policy off"
            )

        self.strategy_name = self._strategy_name([placed.device for placed in self.placed])
        if self.strategy_name == "central" and first.env_device is not None:
            raise InputError(
                "weights=central would take a tensor env's every step through the host; use shared"
            )
        self.has_weights = bool(weights)
        delayed = options.overlap and (in_process or self.strategy_name == "central")
        exact = options.overlap and not delayed
        self._backlog = 1 if exact else self._spec.backlog or 0
        ahead = self._backlog if self._spec.together else 0
        plan = WeightPlan(self.placed, weights, in_process, self._backlog > 0, counters, ahead, exact)
        self.strategy = self._spec.strategies[self.strategy_name](plan)
        if delayed:
            self.strategy = DelayedWeights(self.strategy, counters)
        if (
            self._spec.backlog is None and not in_process
        ):  # or samples would depend on which worker wrote when
            self._supervisor.fills_replay = False
        if options.policy_factory:  # every build starts from the same weights: the learner's, if there is one
            self.strategy.publish(
                weights if policy is None else match_weights(policy, weights, self.optional_weights), 0
            )
        return outputs

    def _strategy_name(self, devices: list[torch.device]) -> str:
        if self._options.weights != "auto":
            return self._options.weights
        env_is_on_device = self._envs[0].env_device not in (None, CPU)
        on_accelerator = any(device != CPU for device in devices)
        prefers_central = on_accelerator and not env_is_on_device and not self._workers_build
        return "central" if prefers_central and "central" in self._allowed else self._allowed[0]

    def _make_pool(self, outputs: dict[Key, Field]) -> None:
        first, rules, backend, options = self._envs[0], self._rules, self._supervisor.backend, self._options
        stepped = {
            **first.policy_spec.observations,
            **{key: field_of(value, 0) for key, value in rules.state.items()},
        }
        fields = {
            **stepped,
            **first.policy_spec.actions,
            **outputs,
            **{successor(key): value for key, value in stepped.items()},
            **{(*keys.INFO, name): Field(value.shape, value.dtype) for name, value in rules.info.items()},
            **BOOKKEEPING,
            **first.fields,
            **({keys.SUCCESS: Field((), keys.FLOAT32)} if options.record_success else {}),
        }
        self.layout = BatchLayout(fields, *self._batch_size(first.envs, len(first.agents)))
        in_flight = self._backlog * (1 if self._spec.together else backend.size) + 1
        require_memory(
            self.layout.nbytes * (in_flight + 1),
            f"{in_flight + 1} batches of frames_per_batch={options.frames_per_batch:,}",
            "use a smaller frames_per_batch",
        )
        self.frame_keys, self._frames = self._plan_frames(in_flight + MAX_LEASES)
        replay = options.replay_buffer
        if replay is not None and replay.device is not None:
            if not backend.in_process or first.env_device != replay.device:
                raise InputError(
                    f"a DeviceReplay on {replay.device} needs Collector, and an env whose tensors are there; "
                    "use a ReplayBuffer"
                )
            self._supervisor.fills_replay = False  # a rollout may be on another stream than the samples
        self.pool: Pool
        if backend.maps_slots:
            self.pool = SharedPool(self.layout, in_flight, self._supervisor.counters, self._frames)
        elif (
            backend.in_process
            and first.env_device is not None
            and first.env_device != CPU
            and (replay is None or replay.device is not None)
        ):
            self.pool = DevicePool(self.layout, first.env_device)
        else:
            self.pool = PrivatePool(self.layout, self._frames)
        if options.replay_buffer is not None:
            options.replay_buffer.allocate(
                nest(BatchLayout(fields, 1, 1).zeros(HostArrays()), (1, 1)), self.num_envs
            )

    def _plan_frames(self, slots: int) -> tuple[list[Key], FrameMemory]:
        """The observations that cross to the storing device only once, and where acting leaves them there."""
        first, options, backend = self._envs[0], self._options, self._supervisor.backend
        device, fields = self.storing_device or CPU, first.policy_spec.observations
        frame_keys = indexable(fields)
        stay = (
            (self._actors or first.built)
            and (backend.in_process or backend.maps_slots)
            and (options.replay_buffer is None and not options.init_random_frames)
            and all(placed.device == self.storing_device for placed in self.placed)
            and is_staged(first.env_device, device, options.graphs)
        )
        if not stay:
            return [key for key in frame_keys if fields[key].dtype == "uint8" and device != CPU], no_frames
        if backend.in_process or self.strategy_name == "central":
            layout = self.layout
            return frame_keys, lambda slot: new_frames(layout, frame_keys, device)
        return frame_keys, SharedFrames(self.layout, frame_keys, slots, device)

    def _attach(self, outputs: list[Key]) -> Pipeline:
        supervisor, together, count = self._supervisor, self._spec.together, self._envs[0].envs
        server = None
        if self.strategy_name == "central" and self._actors:
            for actor in self._actors.values():
                actor.prepare(outputs, HostArrays())
            server = InferenceServer([self._actors[placed] for placed in self.placed], count)
            server.seed(Seeds(self._options.seed))
        supervisor.attach(
            [
                RolloutSpec(
                    layout=self.layout,
                    outputs=outputs,
                    slots=self.pool.block if isinstance(self.pool, SharedPool) else None,
                    rows=slice(worker * count, (worker + 1) * count) if together else slice(0, count),
                    receiver=self.strategy.receiver(worker),
                    policy_device=placed.device,
                    served=server is not None,
                    replay_buffer=self._options.replay_buffer if supervisor.fills_replay else None,
                    frames=self._frames if isinstance(self._frames, SharedFrames) else no_frames,
                )
                for worker, placed in enumerate(self.placed)
            ]
        )
        scheduler = self._scheduler(server)
        return Pipeline(
            scheduler, self.strategy, server, self.pool, self.layout, self.has_weights, self.optional_weights
        )

    def _scheduler(self, server: InferenceServer | None) -> Scheduler:
        if self._backlog:
            kind = PrefetchScheduler if self._spec.together else AsyncScheduler
            return kind(self._supervisor, self.pool, self.strategy, self._backlog)
        on_demand = SyncScheduler(self._supervisor, self.pool, self.strategy, server)
        if isinstance(self.strategy, DelayedWeights):
            return SecondStreamScheduler(on_demand, self.strategy, self.placed[0].device)
        return on_demand
