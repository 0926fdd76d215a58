"""Everything that touches Ray."""

from collectors.imports import import_extra

import_extra("ray", "ray")

from collectors.ray.snapshots import ObjectStoreSnapshots  # noqa: E402
from collectors.ray.team import RayTeam  # noqa: E402

__all__ = ["ObjectStoreSnapshots", "RayTeam"]
