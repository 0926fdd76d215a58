"""`hydra/sweeper=optuna`: a sweep whose jobs are the trials of a study, which goes on after a requeue.

Hydra's own plugin needs an Optuna from 2022, which today's SQLAlchemy has left without a database.
"""

import dataclasses
import math
import shlex
import statistics
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import optuna
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn
from hydra.utils import get_method, instantiate
from omegaconf import DictConfig, OmegaConf
from optuna.samplers import BaseSampler, GridSampler
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from collectors.errors import InputError
from collectors.runtime.checks import require_count, require_fraction, require_one_of
from collectors.runtime.files import write_whole
from runner.cli import search_space, sweep_folder
from runner.cli.pruning import MedianRule
from runner.config.composer import parse
from runner.config.overrides import OPEN_GROUPS
from runner.config.sweep_options import StudySettings
from runner.config.text import dump_yaml

JOB = "onecopy_job"  # a trial's attribute: its sweep, its number in it, and its overrides
LUCK = "The best trial was partly lucky, so do not report its return. Run its settings on new seeds:"

Launcher = Callable[[Sequence[Sequence[str]], int], Sequence[JobReturn]]


class Study:
    def __init__(self, config: DictConfig, folder: Path, loader: ConfigLoader) -> None:
        """Refuses what it can before anything is written."""
        self._config, self._folder, self._loader = config, folder, loader
        self._settings = settings = config.hydra.sweeper
        _check(config)
        older = {key: search_space.as_sweep(entry) for key, entry in (settings.search_space or {}).items()}
        in_file = [f"{key}={value}" for key, value in (settings.params or older).items()]
        typed: Any = OmegaConf.to_container(config.hydra.overrides.task)  # each job resolves its own ${seed}
        by_key = {x.get_key_element(): x for x in map(parse, [*in_file, *typed])}
        searched = {key: x for key, x in by_key.items() if x.is_sweep_override()}
        for override in searched.values():
            override.config_loader = loader  # which lists the options for glob()
        self._fixed = {key: x for key, x in by_key.items() if key not in searched}
        listed = "seed" in searched and not searched["seed"].is_interval_sweep()
        self._seeds = search_space.grid_values(searched.pop("seed")) if listed else []
        self._sign = sign = 1 if settings.direction == "maximize" else -1
        after = settings.prune_after_trials, settings.prune_after_frames
        self.rule = MedianRule(folder, len(self._seeds) or 1, sign, *after) if settings.pruner else None
        self._space = {key: search_space.distribution(x) for key, x in searched.items()}
        self._grid, self._total = None, settings.n_trials
        if get_method(settings.sampler._target_) is GridSampler:
            self._grid = {key: search_space.grid_values(x) for key, x in searched.items()}
            self._total = min(self._total, math.prod(map(len, self._grid.values())))

    def run(self, launch: Launcher, sweep_id: str) -> bool:
        """Whether every trial that it launched gave a score, or was pruned."""
        study, all_scored = self._open(sweep_id), True
        own = [x for x in study.trials if x.user_attrs.get(JOB, {}).get("sweep") == sweep_id]
        # What a requeue cut short comes first, and resumes in its own folder.
        batch = {x.number: x.user_attrs[JOB] for x in own if x.state == TrialState.RUNNING}
        asked = len(own)
        while batch or asked < self._total:
            if not batch:
                numbers = range(asked, min(asked + self._settings.n_jobs, self._total))
                batch, asked = dict(self._ask(study, sweep_id, number) for number in numbers), numbers.stop
            states = self._run_trials(study, batch, launch)
            failed = states.count(TrialState.FAIL)
            batch, all_scored = {}, all_scored and not failed
            if failed / len(states) > self._settings.max_failure_rate:
                limit = f"hydra.sweeper.max_failure_rate={self._settings.max_failure_rate}"
                share = f"{failed} of {len(states)} trials"
                print(f"The study ends: {share} failed, and {limit}", file=sys.stderr)
                break
        return self._write_best(study) and all_scored

    def _open(self, sweep_id: str) -> optuna.Study:
        settings = self._settings
        storage = instantiate(settings.storage) if OmegaConf.is_dict(settings.storage) else settings.storage
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(
                storage=storage
                or JournalStorage(JournalFileBackend(str(self._folder / sweep_folder.JOURNAL))),
                study_name=settings.study_name or f"{self._folder.name}-{sweep_id}",
                direction=settings.direction,
                load_if_exists=True,
            )
        except (SQLAlchemyError, ImportError, RuntimeError) as error:
            raise InputError(
                f"hydra.sweeper.storage={storage} cannot be opened ({str(error).splitlines()[0]}); "
                "give a database URL such as sqlite:///study.db, in a folder that exists"
            ) from None
        if (stored := study.direction.name.lower()) != settings.direction:
            raise InputError(
                f"the study {study.study_name} was made to {stored}; "
                f"set hydra.sweeper.direction={stored}, or choose another hydra.sweeper.study_name"
            )
        study.sampler = self._sampler(len(study.trials))
        print(f"Study {study.study_name}, with {len(study.trials)} trials so far", file=sys.stderr)
        if self._seeds:
            print(f"Each trial runs on {len(self._seeds)} seeds, and scores their mean.", file=sys.stderr)
        return study

    def _sampler(self, trials_so_far: int) -> BaseSampler:
        given = {key: x for key, x in self._settings.sampler.items() if x is not None and key != "_partial_"}
        if "n_ehvi_candidates" in given:  # MOTPE has become a part of TPE
            given["n_ei_candidates"] = given.pop("n_ehvi_candidates")
        if self._grid is not None:
            return instantiate(given, _partial_=True)(self._grid)
        if "seed" in given:
            given["seed"] += trials_so_far  # or a study that goes on would draw its first trials again
        return instantiate(given, _convert_="all")

    def _ask(self, study: optuna.Study, sweep_id: str, number: int) -> tuple[int, dict[str, Any]]:
        trial = study.ask(self._space)
        for key, override in self._fixed.items():
            trial.set_user_attr(key, override.get_value_element_as_str())
        if self._settings.custom_search_space:
            get_method(self._settings.custom_search_space)(self._config, trial)
        if both := sorted(trial.params.keys() & self._fixed):
            raise InputError(f"{both[0]} is both set and searched by custom_search_space; leave one out")
        job = {"sweep": sweep_id, "number": number, "overrides": self._overrides(trial.params)}
        trial.set_user_attr(JOB, job)
        return trial.number, job

    def _overrides(self, params: dict[str, Any]) -> list[str]:
        fixed = [str(x.input_line) for key, x in self._fixed.items() if key not in params]
        return [f"{key}={value}" for key, value in params.items()] + fixed

    def _run_trials(self, study: optuna.Study, batch: dict[int, Any], launch: Launcher) -> list[TrialState]:
        seeds, trials = [[f"seed={seed}"] for seed in self._seeds] or [[]], list(batch.values())
        jobs = [trial["overrides"] + seed for trial in trials for seed in seeds]
        returns, states = iter(launch(jobs, trials[0]["number"] * len(seeds))), []
        for number, trial in batch.items():
            scores = [next(returns).return_value for _ in seeds]
            # The mean of the seeds that survived would flatter settings that diverge.
            score = math.nan if None in scores else statistics.fmean(scores)
            states.append(TrialState.FAIL if math.isnan(score) else TrialState.COMPLETE)
            if self.rule and "pruned" in self.rule.statuses(trial["number"]):
                states[-1] = TrialState.PRUNED
            try:
                study.tell(number, score if states[-1] == TrialState.COMPLETE else None, states[-1])
            except RuntimeError as error:
                # A grid's last trial is stored, and then its sampler tries to stop an `optimize()`.
                if "Study.stop" not in str(error):
                    raise
        return states

    def _write_best(self, study: optuna.Study) -> bool:
        if not (trials := study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])):
            print("No trial has an evaluation return on every seed, so there is no best.", file=sys.stderr)
            return False
        # A seed that was drawn is no setting: trials that differ in nothing else count by their mean.
        scores: dict[tuple[tuple[str, Any], ...], list[Any]] = {}
        for trial in trials:
            settings = tuple(pair for pair in trial.params.items() if pair[0] != "seed")
            scores.setdefault(settings, []).append(trial.value)
        means = {settings: statistics.fmean(values) for settings, values in scores.items()}
        chosen = max(means, key=lambda settings: self._sign * means[settings])
        best = {"name": "optuna", "best_params": dict(chosen), "best_value": means[chosen]}
        write_whole(self._folder / sweep_folder.RESULTS, yaml.safe_dump(best, sort_keys=False))
        print(f"Best return: {means[chosen]:g}, with", *(f"{key}={value}" for key, value in chosen))
        self._write_config(dict(chosen), [trial.params.get("seed", 0) for trial in trials])
        return True

    def _write_config(self, params: dict[str, Any], drawn_seeds: list[int]) -> None:
        """Every setting is in it, so it needs no file of the user's and no later preset changes it."""
        config = self._loader.load_sweep_config(self._config, overrides := self._overrides(params))
        plain: Any = OmegaConf.to_container(config)
        choices = plain.pop("hydra")["runtime"]["choices"]
        plain["choices"] = plain.get("choices", {}) | {k: x for k, x in choices.items() if x and "/" not in k}
        plain["seed"] = new = max(config.seed, *self._seeds, *drawn_seeds) + 1
        del plain["logger"]  # one logger's settings mean nothing to another, so the command has them
        groups = [{group: "wandb" if group == "logger" else None} for group in OPEN_GROUPS]
        path = self._folder / sweep_folder.BEST
        args = [f"--config-dir={path.parent}", f"--config-name={path.stem}", f"seed=range({new},{new + 5})"]
        args += [x for x in overrides if x.startswith(("logger=", "logger."))]
        advice = f"{LUCK}\n  python -m runner -m {shlex.join(args)}\n"
        body = dump_yaml({"defaults": ["_self_", *groups, "application"], **plain})
        write_whole(path, textwrap.indent(advice, "# ") + body)
        print(advice, end="")


def _check(config: DictConfig) -> None:
    settings = config.hydra.sweeper
    known = [x.name for x in dataclasses.fields(StudySettings) if x.name not in ("_target_", "defaults")]
    if unknown := [key for key in settings if key not in (*known, "_target_")]:
        raise InputError(f"unknown key hydra.sweeper.{unknown[0]}; use any of {', '.join(known)}")
    require_one_of("hydra.sweeper.direction", settings.direction, ("maximize", "minimize"))
    require_one_of("hydra.sweeper.pruner", settings.pruner or "null", ("median", "null"))
    for key in ("n_trials", "n_jobs", "prune_after_trials"):
        require_count(f"hydra.sweeper.{key}", settings[key])
    require_fraction("hydra.sweeper.max_failure_rate", settings.max_failure_rate)
    sweep: Any = OmegaConf.to_container(config.hydra.sweep)
    if settings.pruner and sweep["subdir"] != "${hydra.job.num}":
        raise InputError("hydra.sweeper.pruner finds a trial's jobs by number; leave out hydra.sweep.subdir")
