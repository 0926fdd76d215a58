"""An LSTM or GRU whose whole state is one vector, which is zero at the start of an episode.

The cells are written out, because torch's own do not run on every device.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.lstm, self.size = kind == "lstm", size
        self.state_size, gates = (2 * size, 4 * size) if self.lstm else (size, 3 * size)
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(size, gates)
        for layer in (self.from_input, self.from_state):
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """The `[batch, state_size]` state after seeing `[batch, inputs]` features."""
        n, seen, recalled = self.size, self.from_input(features).float(), self.from_state(self.output(state))
        if self.lstm:
            scores = seen + recalled
            gates = scores[:, : 3 * n].sigmoid()
            write, keep, read = gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]
            cell = keep * state[:, n:] + write * scores[:, 3 * n :].tanh()
            return torch.cat([read * cell.tanh(), cell], dim=1)
        gates = (seen[:, : 2 * n] + recalled[:, : 2 * n]).sigmoid()
        reset, keep = gates[:, :n], gates[:, n:]
        candidate = (seen[:, 2 * n :] + reset * recalled[:, 2 * n :]).tanh()
        return candidate + keep * (state - candidate)

    def output(self, state: Tensor) -> Tensor:
        return state[:, : self.size]

    # Compiling would unroll the loop, and take minutes for a long batch.
    @torch.compiler.disable
    def unroll(self, features: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """The state after each step, given that before the first and `[envs, time]` episode starts.

        `features` and the result are `[envs * time, ...]`.
        """
        inputs, carried = features.reshape(*is_init.shape, -1), (~is_init).float()[..., None]
        states = []
        for step in range(is_init.shape[1]):
            state = self.forward(inputs[:, step], state * carried[:, step])
            states.append(state)
        return torch.stack(states, dim=1).flatten(0, 1)
