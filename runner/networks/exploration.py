"""Whether a policy explores, which tensordict's interaction type decides."""

from __future__ import annotations

from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type


def exploring() -> bool:
    return interaction_type() is not InteractionType.DETERMINISTIC
