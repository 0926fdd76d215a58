"""Spaces in the types that a checkpoint may hold."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from collectors.envs.action_masks import ActionMask
from collectors.envs.spaces import subspaces
from runner.storage.checkpoints import portable, restored

_ARGUMENTS = {
    spaces.Box: ("low", "high"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
}
_MASK_ARGUMENTS = ("env_name", "key", "counts", "starts", "nested", "in_info")


def stored_space(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [(str(name), stored_space(part)) for name, part in subspaces(space).items()]
        return {"kind": "Dict" if isinstance(space, spaces.Dict) else "Tuple", "parts": parts}
    if isinstance(space, ActionMask):
        return {"kind": "ActionMask", "arguments": {name: getattr(space, name) for name in _MASK_ARGUMENTS}}
    kind = next(kind for kind in _ARGUMENTS if isinstance(space, kind))
    arguments = {name: portable(getattr(space, name)) for name in _ARGUMENTS[kind]}
    if kind is not spaces.MultiBinary:
        arguments["dtype"] = np.dtype(space.dtype).name
    return {"kind": kind.__name__, "arguments": arguments}


def restored_space(stored: dict[str, Any]) -> Space:
    if stored["kind"] == "ActionMask":
        return ActionMask(**stored["arguments"])
    if "parts" not in stored:
        return getattr(spaces, stored["kind"])(**restored(stored["arguments"]))
    parts = [(name, restored_space(part)) for name, part in stored["parts"]]
    return spaces.Dict(parts) if stored["kind"] == "Dict" else spaces.Tuple(dict(parts).values())
