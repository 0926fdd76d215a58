"""The parts that the algorithms share, so that each algorithm's own file is little more than its loss."""

from runner.algorithms.blocks.off_policy import OffPolicy
from runner.algorithms.blocks.on_policy import OnPolicy

__all__ = ["OffPolicy", "OnPolicy"]

capturable = True  # its modules keep to the rules of a graph
