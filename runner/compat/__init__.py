"""What exists only for subclasses that were written against a release. Importing it applies it.

`runner.algorithms` imports it, as a program may define and build its subclass before it calls `train()`, or
never call it.
"""

from runner.algorithms.blocks.learner import Learner
from runner.algorithms.blocks.learner_settings import ActorCriticSettings, LearnerSettings
from runner.algorithms.blocks.off_policy import ReplaySettings
from runner.compat.additions import Additions
from runner.compat.own_settings import allow_own
from runner.compat.short_names import allow_short_names
from runner.networks.mlp import MLP

Learner.parts_kind = Additions
allow_own(LearnerSettings, ActorCriticSettings, ReplaySettings)
allow_short_names(MLP)
