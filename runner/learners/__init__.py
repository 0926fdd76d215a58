"""Data-parallel learners: what they work out together, and how they find that one is lost."""

from runner.learners.interface import LearnerError, Learners, current_learners

__all__ = ["LearnerError", "Learners", "current_learners"]
