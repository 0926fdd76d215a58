"""Lets a subclass of some settings keep a field that it declared before they had one of that name."""

import inspect
from dataclasses import MISSING, Field, field
from types import MappingProxyType
from typing import Any

NEWER = ("target_kl", "hindsight", "actor_observations", "critic_observations")


def allow_own(*bases: Any) -> None:
    for base in bases:
        base.__init_subclass__ = classmethod(_keep_own_fields)


def _keep_own_fields(subclass: Any) -> None:
    """A field that is declared again keeps its first place, where only a keyword may have any default."""
    inherited = {name for base in subclass.__mro__[1:] for name in getattr(base, "__dataclass_fields__", ())}
    for name in inherited & inspect.get_annotations(subclass).keys():
        own = vars(subclass).get(name, MISSING)
        own = own if isinstance(own, Field) else field(default=own)
        own.kw_only = True
        if name in NEWER:
            own.metadata = MappingProxyType({**own.metadata, "own": True})
        setattr(subclass, name, own)
