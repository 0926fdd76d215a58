"""`python -m runner`: from the arguments to one job, a sweep of them, or Hydra's own help."""

import argparse
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import OmegaConf

from collectors.errors import InputError
from runner.cli.failures import run_command
from runner.cli.job import run_job
from runner.cli.sweep import run_sweep
from runner.config import composer, resume
from runner.storage.run_folder import launch_name


def main(argv: list[str]) -> int:
    """Returns the exit status."""
    parser = get_args_parser()
    parser.prog = "python -m runner"
    args = parser.parse_intermixed_args(argv)
    if args.config_path or args.experimental_rerun:
        parser.error("use --config-dir for your own config files, and resume=RUN_DIR to resume a run")
    name = launch_name(argv)
    OmegaConf.register_new_resolver("launch_name", lambda: name, replace=True)
    return run_command(lambda: _dispatch(parser, args))


def _dispatch(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # A run folder is taken as typed, since Hydra would read a comma or an equals sign in it as syntax.
    folders = [item.removeprefix("resume=") for item in args.overrides if item.startswith("resume=")]
    overrides = [str(composer.parse(item).input_line) for item in args.overrides if item[:7] != "resume="]
    config_name = args.config_name or "config"
    if folders and folders[-1] != "null":
        if args.multirun:
            raise InputError("resume= takes one run at a time; leave out -m")
        folder = Path(folders[-1].strip("'\"")).expanduser().resolve()
        config_name, overrides = resume.CONFIG_NAME, resume.prepare_resume(folder, overrides)
    args.overrides = overrides

    with composer.open_hydra(args.config_dir) as hydra, composer.explained(hydra, config_name, overrides):
        if args.help:
            hydra.app_help(config_name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(config_name, parser, args)
        elif args.cfg:
            hydra.show_cfg(config_name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, config_name, overrides)
        elif args.shell_completion:
            hydra.shell_completion(config_name, overrides)
        else:
            return _launch(hydra, config_name, overrides, args.multirun)
    return 0


def _launch(hydra: Hydra, config_name: str, overrides: list[str], multirun: bool) -> int:
    # Only a config file or an override can ask for a sweep without -m, and composing takes a while.
    may_sweep = config_name != "config" or any(("experiment=" in x or "hydra.mode=" in x) for x in overrides)
    if multirun or may_sweep:
        config = composer.preview(hydra, config_name, overrides)
        if multirun or config.hydra.mode == RunMode.MULTIRUN:
            return run_sweep(hydra, config_name, overrides, config)
    objective = hydra.run(config_name, run_job, overrides).return_value
    return 1 if objective is None else 0
