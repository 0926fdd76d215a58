"""Imported by the fork server alone, so that workers start in milliseconds and share these modules' memory."""

import gc

import gymnasium.envs.classic_control  # noqa: F401

import collectors.replay
import collectors.weights.choice
import collectors.workers.host  # noqa: F401

gc.freeze()  # a collection in a worker would write to every one of these objects, and so copy its page
