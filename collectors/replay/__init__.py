"""A replay buffer that several processes write into while one samples from it."""

from collectors.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
