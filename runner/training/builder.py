"""Puts a run together, new or resumed. Whatever can be refused is refused before a worker starts."""

import hashlib
import logging
import secrets
import shutil
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import collectors
from collectors.envs.spaces import walk
from collectors.errors import InputError
from collectors.graphs import Graphs
from collectors.runtime.checks import require_count
from collectors.runtime.devices import parse_device, resolve_device
from runner.agent import Agent, build_agent, learner_device
from runner.algorithms.interface import Algorithm
from runner.config.schema import Config
from runner.datasets import DatasetWriter, load_dataset
from runner.distributed.replay_shares import ReplayShares
from runner.distributed.replicas import Replica, SoleCopy
from runner.envs.env import EnvFactory, describe_task
from runner.envs.wrapper_statistics import RETURNS
from runner.evaluation.evaluator import Evaluator
from runner.learners import Learners
from runner.metrics.experience import ExperienceMetrics
from runner.networks.encoders import is_image
from runner.storage import random_state
from runner.storage.checkpoints import REPLAY, Checkpoints, ReadOnlyCheckpoints
from runner.storage.run_folder import RECORDING, SCRATCH, read_summary
from runner.tracking.console import Console
from runner.tracking.interface import RunInfo
from runner.tracking.loggers import Loggers
from runner.tracking.metrics_file import MetricsFile
from runner.training.acting import acting_graphs
from runner.training.batch_size import with_whole_steps
from runner.training.callbacks import Callbacks
from runner.training.compiling import compile_if_it_gains
from runner.training.fine_tuning import initialize
from runner.training.hindsight import connect_hindsight
from runner.training.lag import lag_options
from runner.training.scores import Scores
from runner.training.sources import CollectorSource, DatasetSource, DataSource
from runner.training.stopping import StopRequest
from runner.training.trainer import Trainer
from runner.training.update_count import warn_of_tiny_minibatches

log = logging.getLogger(__name__)


WORKER_OPTIONS = ("num_workers", "timeout", "max_restarts")
# Each kind's class, and the options that it takes besides those that all do.
COLLECTORS = {
    "single": ("Collector", ()),
    "multisync": ("MultiSyncCollector", (*WORKER_OPTIONS, "start_method")),
    "multiasync": ("MultiAsyncCollector", (*WORKER_OPTIONS, "start_method", "max_backlog")),
    "ray": ("RayCollector", (*WORKER_OPTIONS, "sync", "address", "resources", "max_backlog")),
}
SHARED_OPTIONS = (
    "frames_per_batch",
    "max_frames_per_traj",
    "reset_at_each_iter",
    "compile_policy",
)


def build_trainer(
    config: Config,
    typed: Container[str],
    run: RunInfo,
    changed: Mapping[str, str] | None,
    env: EnvFactory | None,
    callbacks: Sequence[object],
    stop: StopRequest,
    learners: Learners,
    resources: ExitStack,
) -> Trainer:
    """`changed` is None for a new run; for a resumed one, it says how the config differs from before."""
    random_state.seed_all(config.seed)
    hooks = Callbacks([*(callback.partial()() for callback in config.callbacks), *callbacks])
    scratch = run.folder / SCRATCH
    if not learners.rank:
        shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
        resources.callback(shutil.rmtree, scratch, ignore_errors=True)
    learners.barrier()
    threads = torch.get_num_threads()
    resources.callback(torch.set_num_threads, threads)
    torch.set_num_threads(config.threads or 1)  # on a small network, more only wait for each other
    with learners.as_current():
        agent = build_agent(config, env, scratch)
    resources.callback(agent.close)
    if "collector.frames_per_batch" not in typed:
        agent = with_whole_steps(agent)
    algorithm, setup = agent.algorithm, agent.setup
    if _has_images(setup.observation_space):
        torch.set_num_threads(config.threads or threads)

    _check_data_source(config, algorithm)
    connect_hindsight(agent, resources)
    if (graphs := getattr(algorithm, "update_graphs", None)) is None:
        graphs = Graphs("the update", config.graphs, setup.device)
        graphs.run_eagerly(
            f"{type(algorithm).__name__} is not an OnPolicy or OffPolicy, and has no update_graphs"
        )
    if learners.count > 1:
        graphs.run_eagerly(f"its {learners.count} learners exchange gradients, which no graph holds")
    log.info("Update: %s", graphs)
    warn_of_tiny_minibatches(agent)
    checkpoints = (ReadOnlyCheckpoints if learners.rank else Checkpoints)(run.folder, config.checkpoint.keep)
    replay = None
    if algorithm.replay is not None and not algorithm.offline:
        replay = ReplayShares(algorithm.replay, learners, checkpoints)
        if agent.env.device is not None:
            cause = getattr(algorithm, "why_host_replay", None) or "the algorithm has built it there"
            place = algorithm.replay.device
            log.info("Replay: %s", f"on {place}" if place else f"on the host, as {cause}")
    state = None if changed is None else _restore(config, algorithm, replay, checkpoints, changed)
    if len(set(learners.gather(state and state["frames"]))) > 1:
        raise InputError(f"the machines see different checkpoints in {checkpoints.folder}; resume again")
    hooks.load_state_dict(state.get("callbacks", {}) if state else {})
    if state:
        agent.load_statistics(state)
        history = {key: state[key] for key in ("logged_frames", "unwritten_rows") if key in state}
        run = replace(run, start_frames=state["frames"], **history)
    elif config.init_from is not None:
        initialize(agent, checkpoints, learners, restarted=changed is not None)
    compile_if_it_gains(agent, run.start_frames)
    if RETURNS in agent.env.statistics.names:
        log.warning("Training returns are in NormalizeReward's units; evaluation's are the env's own.")

    source: DataSource
    if algorithm.offline:
        assert config.dataset is not None
        assert algorithm.replay is not None
        size = load_dataset(config.dataset, algorithm.replay, setup.observation_space, setup.action_space)
        log.info("Loaded %d transitions from %s", size, config.dataset)
        source = DatasetSource(config.collector.frames_per_batch)
    else:
        source = _collector_source(agent, run, learners, resources)
    if state:
        source.load_state_dict(state["experience"], state["frames"])

    evaluator = None
    if config.eval.episodes:
        device = None if config.collector.reserves_gpus else _policy_devices(agent)
        supervised = config.collector.kind != "single" and not algorithm.offline
        evaluator = Evaluator.of(agent, device[0] if isinstance(device, list) else device, supervised)
    scores = Scores(describe_task(config, agent.env.is_atari), checkpoints, state, changed or {})
    learners.barrier()  # no rank has refused the run
    loggers = Loggers([]) if learners.rank else _loggers(config, run)
    replica = SoleCopy(algorithm) if learners.count == 1 else Replica(algorithm, learners)
    if learners.rank:  # its networks were built from the run's seed, and from here on its noise is its own
        random_state.seed_all(learners.seed(config.seed + run.start_frames))
    elif state:
        random_state.restore(state["random"])
    return Trainer(
        agent,
        replica,
        graphs,
        source,
        evaluator,
        scores,
        checkpoints,
        replay,
        loggers,
        hooks,
        stop,
        learners,
        state,
    )


def _loggers(config: Config, run: RunInfo) -> Loggers:
    # The console comes first. The metrics file is opened last, as that cuts it back to the checkpoint.
    chosen = [build(run) for build in [logger.partial() for logger in config.loggers]]
    return Loggers([Console(run), MetricsFile(run), *chosen])


def _has_images(space: gym.Space) -> bool:
    return any(is_image(leaf) for _, leaf in walk(space))


def _policy_devices(agent: Agent) -> torch.device | list[torch.device] | None:
    """Where the policy acts; None is wherever the learner is."""
    config, setup = agent.config, agent.setup
    if config.collector.reserves_gpus and config.policy_device is not None:  # this machine may have none
        names = config.policy_device
        if isinstance(names, tuple):
            return [parse_device(name) for name in names]
        return parse_device("cuda" if names == "auto" else names)
    if isinstance(config.policy_device, tuple):
        return [resolve_device(name) for name in config.policy_device]
    if config.policy_device is not None:
        return learner_device(config.policy_device)
    if agent.env.device is not None and config.collector.kind != "ray":
        return agent.env.device  # a step's tensors then go nowhere
    if setup.device.type == "cpu" or config.weights.strategy == "central":
        return None
    # A small network's step costs less on the CPU than its trip to the accelerator. Ray's actors have
    # no accelerator unless they reserve one.
    stays = _has_images(setup.observation_space)
    return setup.device if stays and config.collector.kind != "ray" else torch.device("cpu")


def _check_data_source(config: Config, algorithm: Algorithm) -> None:
    name = type(algorithm).__name__
    if config.eval.target_return is not None and not config.eval.episodes:
        raise InputError("eval.target_return needs evaluations; set eval.episodes to 1 or more")
    if algorithm.offline and config.dataset is None:
        raise InputError(
            f"{name} learns from a dataset; give dataset=DIR, which record=DIR writes in any run"
        )
    if algorithm.offline:  # no memory limits a batch of updates, and nothing interrupts one
        require_count("collector.frames_per_batch", config.collector.frames_per_batch, most=100_000_000)
    if algorithm.offline and config.record is not None:
        raise InputError(f"{name} collects nothing to record; leave out record={config.record}")
    if not algorithm.offline and config.dataset is not None:
        raise InputError(
            f"{name} collects its own data; leave out dataset={config.dataset}, or use algo=cql or iql"
        )


def _restore(
    config: Config,
    algorithm: Algorithm,
    replay: ReplayShares | None,
    checkpoints: Checkpoints,
    changed: Mapping[str, str],
) -> dict[str, Any] | None:
    if (newest := checkpoints.load_newest(with_replay=replay is not None)) is None:
        if read_summary(checkpoints.folder.parent).get("status") == "finished":
            raise InputError(
                f"there is no checkpoint in {checkpoints.folder} to resume from; start a new run"
            )
        log.warning("The run had not saved a checkpoint yet, so it starts over.")
        return None
    path, state = newest
    if not config.checkpoint.keep:
        raise InputError(
            "cannot resume with checkpoint.keep=0, as the run's last checkpoint would not hold its result; "
            "use 1 or more"
        )
    if config.total_frames < state["frames"] and "total_frames" in changed:
        raise InputError(
            f"cannot resume with total_frames={config.total_frames}, as the run has reached "
            f"{state['frames']} frames; give a larger number"
        )
    try:
        algorithm.load_state_dict(state["algorithm"])
        if replay is not None:
            replay.restore(path / REPLAY)
    except (ValueError, RuntimeError, KeyError) as error:
        if not (suspects := [text for key, text in changed.items() if key.startswith(("algo.", "env."))]):
            raise
        raise InputError(
            f"cannot resume with {', '.join(suspects)}, which does not fit the checkpoint; "
            f"leave it out, or start a new run ({error})"
        ) from None
    log.info("Resuming at frame %d from %s", state["frames"], path)
    return state


def _collector_source(
    agent: Agent, run: RunInfo, learners: Learners, resources: ExitStack
) -> CollectorSource:
    config, setup, algorithm, recorder = agent.config, agent.setup, agent.algorithm, None
    if config.record is not None:
        spaces = setup.observation_space, setup.action_space
        recorder = DatasetWriter(
            config.record, *spaces, config.env.id, run.start_frames, _recording_id(run.folder), cut=False
        )
        resources.callback(recorder.close)
    metrics = ExperienceMetrics(
        config.collector.total_envs, agent.env.agents, config.env.info_keys, config.env.stagger
    )
    source = CollectorSource(metrics, recorder, learners)
    name, own_options = COLLECTORS[config.collector.kind]
    options = {key: getattr(config.collector, key) for key in SHARED_OPTIONS + own_options}
    options |= lag_options(config.collector, algorithm, setup.device, agent.env.rows)
    options["cudagraph_policy"], source.why_eager = acting_graphs(agent, _policy_devices(agent))
    if agent.env.device is None and not config.collector.overlap:
        source.waits_for = setup.device
    # A policy that has been trained fills replay itself. Its updates still wait for as many frames.
    random_frames = algorithm.init_random_frames if config.init_from is None else 0
    source.collector = getattr(collectors, name)(
        agent.env.recipe,
        algorithm.policy,
        policy_state=algorithm.policy_state,
        init_random_frames=-(-random_frames // learners.count),
        replay_buffer=algorithm.replay,
        num_envs=config.collector.total_envs,
        total_frames=-(-config.total_frames // learners.count),
        weights=config.weights.strategy,
        policy_device=_policy_devices(agent),
        storing_device=setup.device if algorithm.replay is None else algorithm.replay.device or "cpu",
        info_keys=config.env.info_keys,
        record_success=True,
        observer=source.observe,
        seed=learners.seed(config.seed),
        **{key: value for key, value in options.items() if value is not None},
    )
    resources.enter_context(source.collector)
    acts_here = config.collector.kind == "single" or source.collector.weights == "central"
    source.acts_during_update = config.collector.overlap and acts_here
    return source


def _recording_id(folder: Path) -> str:
    """Neither a copy of the run nor a later one in its place shares it, so neither may cut its dataset."""
    file = folder / RECORDING
    if not file.exists():
        file.write_text(secrets.token_hex(8))
    return hashlib.sha256(bytes(folder.resolve()) + file.read_bytes()).hexdigest()
