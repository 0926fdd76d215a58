"""A policy's structure without its weights, so that a worker can build it on memory that it shares."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
from torch import Tensor, nn

from collectors.errors import PolicyError
from collectors.policy.tensors import weights_of


def pack(policy: Any) -> bytes:
    names = {id(tensor): name for name, tensor in weights_of(policy).items()}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            name = names.get(id(obj))
            return None if name is None else (name, isinstance(obj, nn.Parameter), obj.requires_grad)

    file = io.BytesIO()
    try:
        Packer(file).dump(policy)
    except Exception as error:
        raise PolicyError(
            f"the policy cannot be pickled ({error!r}); build it where it runs with policy_factory, "
            "or use a set-up that acts with the object itself: Collector, or weights='central'"
        ) from error
    return file.getvalue()


def unpack(structure: bytes, weights: Mapping[str, Tensor]) -> Any:
    built: dict[str, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            name, is_parameter, requires_grad = reference
            if name not in built:
                alias = weights[name].detach()
                built[name] = nn.Parameter(alias, requires_grad) if is_parameter else alias
            return built[name]

    return Unpacker(io.BytesIO(structure)).load()
