"""An actor's GPUs: it sees only those that Ray has reserved for it, numbered from 0."""

import math

import torch

from collectors.errors import InputError
from collectors.runtime.devices import DeviceLike, parse_device, resolve_device


def device_in_actor(name: DeviceLike, gpus: float) -> torch.device:
    """What an actor that reserves `gpus` calls the device. It need not exist on this machine."""
    device = parse_device(name)
    if device.type == "cuda" and gpus:
        return torch.device("cuda", device.index % math.ceil(gpus))
    if device.type == "cuda" and not torch.cuda.device_count():
        raise InputError(
            f"policy_device={name}, but this machine has no GPU and the actors reserve none; give them one "
            'with resources={"GPU": 1}, or +collector.resources.GPU=1 on the command line'
        )
    return resolve_device(name)
