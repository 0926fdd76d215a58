"""`python -m runner`: reads the arguments, and runs one job, runs a sweep or prints Hydra's help."""

import argparse
import os
import signal
import sys

from hydra.types import RunMode

from collectors.errors import InputError
from runner.cli.exit_codes import run_command
from runner.cli.job import run_job
from runner.cli.signals import die_by
from runner.config import composer
from runner.config.hydra_internals import Hydra, get_args_parser
from runner.config.overrides import RESUMED, read_overrides
from runner.storage.redaction import without_passwords


def main(argv: list[str]) -> int:
    """Runs the command and returns its exit status."""
    sys.argv[:] = map(without_passwords, sys.argv)  # W&B uploads the command line of a run.
    parser = get_args_parser()
    parser.prog = "python -m runner"
    args = parser.parse_intermixed_args(argv)
    if args.config_path or args.experimental_rerun:
        parser.error("use --config-dir for your own config files, and resume=RUN_DIR to resume a run")
    status = run_command(lambda: _dispatch(parser, args, argv))
    if "WANDB_SWEEP_ID" in os.environ and status - 128 in (signal.SIGINT, signal.SIGTERM):
        # A W&B agent counts any exit status but 0 as a crash, and quits after a few crashes.
        die_by(status - 128)
    return status


def _dispatch(parser: argparse.ArgumentParser, args: argparse.Namespace, argv: list[str]) -> int:
    config_name, overrides = read_overrides(args.overrides, args.config_name or "config")
    if args.multirun and config_name == RESUMED:
        raise InputError("resume= takes one run at a time; leave out -m")
    args.overrides = overrides

    with (
        composer.open_hydra(args.config_dir, argv) as hydra,
        composer.explained(hydra, config_name, overrides),
    ):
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
    # Composing is slow, so the config is previewed only if a file or an override could ask for a sweep.
    may_sweep = config_name != "config" or any(("experiment=" in x or "hydra.mode=" in x) for x in overrides)
    if multirun or may_sweep:
        config = composer.preview(hydra, config_name, overrides)
        if multirun or config.hydra.mode == RunMode.MULTIRUN:
            from runner.cli.sweep import run_sweep

            return run_sweep(hydra, config_name, overrides, config)
    objective = hydra.run(config_name, run_job, overrides).return_value
    return 1 if objective is None else 0
