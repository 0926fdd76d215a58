"""What a collector raises."""


class WorkerError(RuntimeError):
    """A worker raised, died or hung. `worker` is its index."""

    def __init__(self, message: str, worker: int = -1) -> None:
        super().__init__(message)
        self.worker = worker


class SetupError(ValueError):
    """Arguments that do not fit the envs. It reaches the caller as it is, even from a worker."""


class PolicyError(TypeError):
    """A policy that does not fit the envs. It reaches the caller as it is, even from a worker."""
