"""Layer and batch normalisation, for one MLP or for each member of an ensemble."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

NORMS = ("layer", "batch")
Select = Callable[[Tensor], Tensor]  # applied to each weight, to choose members or to detach them


class Norm(nn.Module):
    """The gain and the shift that follow a normalisation."""

    def __init__(self, size: int, members: int | None) -> None:
        super().__init__()
        shape = (size,) if members is None else (members, 1, size)
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def affine(self, x: Tensor, select: Select | None) -> Tensor:
        if select is None:
            return torch.addcmul(self.bias, self.weight, x)
        return torch.addcmul(select(self.bias), select(self.weight), x)


class LayerNorm(Norm):
    def forward(self, x: Tensor, select: Select | None = None) -> Tensor:
        return self.affine(layer_norm(x.float(), x.shape[-1:]), select)


class BatchRenorm(Norm):
    """Batch renormalisation (Ioffe, 2017), which for its first `warmup` calls is batch normalisation.

    It takes a batch's statistics only while its own weights learn. So acting, targets and `Critics.frozen`
    use the running ones, and leave them alone.
    """

    MOMENTUM, EPSILON, MAX_SCALE, MAX_SHIFT = 0.01, 1e-3, 3.0, 5.0
    track_running_stats = True  # as torch's layers say it
    running_mean: Tensor
    running_var: Tensor
    calls: Tensor

    def __init__(self, size: int, members: int | None, warmup: int = 0) -> None:
        super().__init__(size, members)
        self.warmup = warmup
        self.register_buffer("running_mean", torch.zeros_like(self.bias))
        self.register_buffer("running_var", torch.ones_like(self.bias))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor, select: Select | None = None) -> Tensor:
        x, running_mean, running_std = x.float(), self.running_mean, (self.running_var + self.EPSILON).sqrt()
        if select is not None:
            return self.affine((x - select(running_mean)) / select(running_std), select)
        if not (self.training and torch.is_grad_enabled()):
            return self.affine((x - running_mean) / running_std, None)
        mean = x.mean(-2, keepdim=x.dim() == 3)
        centred = x - mean
        variance = centred.square().mean(-2, keepdim=x.dim() == 3)
        std = (variance + self.EPSILON).sqrt()
        with torch.no_grad():
            warm = self.calls >= self.warmup
            scale = torch.where(warm, (std / running_std).clamp(1 / self.MAX_SCALE, self.MAX_SCALE), 1.0)
            shift = warm * ((mean - running_mean) / running_std).clamp(-self.MAX_SHIFT, self.MAX_SHIFT)
            self.running_mean.lerp_(mean, self.MOMENTUM)
            self.running_var.lerp_(variance, self.MOMENTUM)
            self.calls.add_(1)
        return self.affine(torch.addcmul(shift, centred, scale / std), None)
