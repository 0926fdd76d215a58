"""An LSTM or GRU whose whole state is one vector, which is zero at the start of an episode."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, 2 * size if kind == "lstm" else size
        self.cell = nn.LSTMCell(inputs, size) if kind == "lstm" else nn.GRUCell(inputs, size)
        for name, parameter in self.cell.named_parameters():
            if name.startswith("weight"):
                nn.init.orthogonal_(parameter)
            else:
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """The `[batch, state_size]` state after seeing `[batch, inputs]` features."""
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(features, state).float()
        return torch.cat(self.cell(features, state.chunk(2, dim=1)), dim=1).float()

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
        for step_features, step_carried in zip(inputs.unbind(1), carried.unbind(1), strict=True):
            state = self(step_features, state * step_carried)
            states.append(state)
        return torch.stack(states, dim=1).flatten(0, 1)
