"""An LSTM or GRU whose whole state is one vector, which is zero at the start of an episode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from runner.networks.mlp import in_float32
from runner.storage.migrations import upgrade_memory


class LSTMCell(nn.LSTMCell):
    """Torch's, with its equations written out for `torch.func.vmap`, which has no rule for the kernel."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        try:
            return super().forward(input, hx)
        except RuntimeError as error:
            if "Batching rule" not in str(error):
                raise
        gates = linear(input, self.weight_ih, self.bias_ih) + linear(hx[0], self.weight_hh, self.bias_hh)
        write, keep, candidate, read = gates.chunk(4, dim=1)
        cell = keep.sigmoid() * hx[1] + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * cell.tanh(), cell


class Memory(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.lstm, self.size = kind == "lstm", size
        self.state_size = 2 * size if self.lstm else size
        self.cell = (LSTMCell if self.lstm else nn.GRUCell)(inputs, size)
        for name, parameter in self.cell.named_parameters():
            (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(parameter)
        self.register_load_state_dict_pre_hook(upgrade_memory)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """The `[batch, state_size]` state after seeing `[batch, inputs]` features."""
        # In float32, as rounding would add up over an episode.
        if self.lstm:
            return torch.cat(
                in_float32(self.cell, features, (state[:, : self.size], state[:, self.size :])), dim=1
            )
        return in_float32(self.cell, features, state)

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
            state = self(inputs[:, step], state * carried[:, step])
            states.append(state)
        return torch.stack(states, dim=1).flatten(0, 1)
