"""Puts a run together, new or resumed. Whatever can be refused is refused before a worker starts."""

import hashlib
import logging
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from collectors import EnvRecipe
from collectors.errors import InputError
from collectors.graphs import Graphs
from runner.algorithms.interface import Algorithm, Setup
from runner.config import agent as parts
from runner.config.schema import Config
from runner.datasets import DatasetWriter, load_dataset
from runner.evaluation.evaluator import Evaluator
from runner.storage import random_state
from runner.storage.checkpoints import REPLAY, Checkpoints
from runner.storage.run_folder import read_summary
from runner.tracking.console import Console
from runner.tracking.interface import Logger, RunInfo
from runner.tracking.metrics_file import MetricsFile
from runner.training.sources import CollectorSource, DatasetSource, DataSource
from runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def assemble_training(
    config: Config, folder: Path, changed: Mapping[str, str] | None, resources: ExitStack
) -> Trainer:
    """`changed` is None for a new run; for a resumed one, it says how the config differs from before."""
    random_state.seed_all(config.seed)
    recipe = parts.build_recipe(config)
    setup = parts.build_setup(config, recipe, folder / ".scratch")
    shutil.rmtree(folder / ".scratch", ignore_errors=True)  # a killed run's
    resources.callback(shutil.rmtree, folder / ".scratch", ignore_errors=True)
    resources.callback(torch.set_num_threads, torch.get_num_threads())
    if config.threads or not parts.has_images(setup.observation_space):
        torch.set_num_threads(config.threads or 1)  # on a small network, more only wait for each other

    algorithm = parts.build_algorithm(config, setup)
    _check_data_source(config, algorithm)
    graphs = getattr(algorithm, "update_graphs", None)
    if graphs is None:
        graphs = Graphs("the update", config.graphs, setup.device)
        graphs.run_eagerly(
            f"{type(algorithm).__name__} is not an OnPolicy or OffPolicy, and has no update_graphs"
        )
    log.info("Update: %s", graphs)
    checkpoints = Checkpoints(folder, config.checkpoint.keep)
    state = None if changed is None else _restore(config, algorithm, checkpoints, changed)

    source: DataSource
    if algorithm.offline:
        assert config.dataset is not None
        assert algorithm.replay is not None
        size = load_dataset(config.dataset, algorithm.replay, setup.observation_space, setup.action_space)
        log.info("Loaded %d transitions from %s", size, config.dataset)
        source = DatasetSource(config.collector.frames_per_batch)
    else:
        source = _collected(config, folder, setup, recipe, algorithm, state, resources)

    evaluator = None
    if config.eval.episodes:
        device = parts.policy_devices(config, setup)
        evaluator = Evaluator.from_config(config, recipe, device[0] if isinstance(device, list) else device)
    return Trainer(config, algorithm, graphs, source, evaluator, checkpoints, state)


def open_loggers(config: Config, run: RunInfo) -> list[Logger]:
    """The console comes first. The metrics file is opened last, as that cuts it back to the checkpoint."""
    chosen = [config.logger.partial()(run)] if config.logger else []
    return [Console(run), MetricsFile(run), *chosen]


def _check_data_source(config: Config, algorithm: Algorithm) -> None:
    name = type(algorithm).__name__
    if algorithm.offline and config.dataset is None:
        raise InputError(
            f"{name} learns from a dataset; give dataset=DIR, which record=DIR writes in any run"
        )
    if algorithm.offline and config.record is not None:
        raise InputError(f"{name} collects nothing to record; leave out record={config.record}")
    if not algorithm.offline and config.dataset is not None:
        raise InputError(
            f"{name} collects its own data; leave out dataset={config.dataset}, or use algo=cql or iql"
        )


def _restore(
    config: Config, algorithm: Algorithm, checkpoints: Checkpoints, changed: Mapping[str, str]
) -> dict[str, Any] | None:
    replay = None if algorithm.offline else algorithm.replay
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


def _collected(
    config: Config,
    folder: Path,
    setup: Setup,
    recipe: EnvRecipe,
    algorithm: Algorithm,
    state: Mapping[str, Any] | None,
    resources: ExitStack,
) -> CollectorSource:
    recorder = None
    if config.record is not None:
        spaces, frames = (setup.observation_space, setup.action_space), state["frames"] if state else 0
        recorder = DatasetWriter(config.record, *spaces, config.env.id, frames, _recording_id(folder))
        resources.callback(recorder.close)

    def open_collector(observer: Any) -> Any:
        return resources.enter_context(parts.build_collector(config, setup, recipe, algorithm, observer))

    fills_replay = algorithm.replay is not None
    source = CollectorSource(
        open_collector, parts.count_envs(config), config.env.info_keys, fills_replay, recorder
    )
    if state:
        source.load_state_dict(state["experience"])
    return source


def _recording_id(folder: Path) -> str:
    """Neither a copy of the run nor a later one in its place shares it, so neither may cut its dataset."""
    file = folder / ".recording"
    if not file.exists():
        file.write_text(secrets.token_hex(8))
    return hashlib.sha256(bytes(folder.resolve()) + file.read_bytes()).hexdigest()
