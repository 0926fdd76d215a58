"""A Hydra application that trains with `collectors` and logs to Weights & Biases."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.evaluation.loading import load_policy

__all__ = ["load_policy"]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and a mistyped key need not wait for torch.
    if name == "load_policy":
        from runner.evaluation.loading import load_policy

        return load_policy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
