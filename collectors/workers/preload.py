"""Imported by the fork server alone, so that workers start at once and share these modules' memory."""

from collectors.runtime.imports import import_for_good

import_for_good(
    "gymnasium.envs.classic_control",
    "collectors.replay",
    "collectors.weights.shared",
    "collectors.weights.snapshot",
    "collectors.workers.host",
)
