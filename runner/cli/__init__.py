"""The command line: arguments, Hydra jobs, sweeps, signals and exit codes."""
