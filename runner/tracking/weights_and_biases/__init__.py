"""Everything that speaks to Weights & Biases. The client is imported on first use, as that is slow."""

from runner.tracking.weights_and_biases.client import leaving_no_trace
from runner.tracking.weights_and_biases.logger import WandbLogger, send_evaluation

__all__ = ["WandbLogger", "leaving_no_trace", "send_evaluation"]
