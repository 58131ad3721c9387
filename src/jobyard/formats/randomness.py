"""Tell the random generators that a workflow seeded from those that it did not.

A job gets a copy of each value that its function names. A copy of an unseeded generator would give
every job the same numbers. Its state does not show how it was seeded, so that is noted at the time.
"""

from __future__ import annotations

import _random
import random
import sys
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any, Final

Recipe = tuple[Callable[..., object], tuple[object, ...]]  # as `__reduce__` gives

_SHARED: Final = {"random": "_inst", "numpy.random.mtrand": "_rand"}  # behind a module's functions
_UNSEEDED: Final = "_jobyard_unseeded"
_ENTROPY_BYTES: Final = 16  # what NumPy takes from the system where it has no seed
_STREAMS: Final = {"PCG64": "inc", "PCG64DXSM": "inc", "Philox": "key"}  # no draw changes these

_entropy: set[int] = set()


class _NotedSeeding:
    """Notes how a generator is seeded.

    It goes below `random.Random`, where it also hears a `seed` that was imported earlier.
    """

    __slots__ = ()

    def seed(self: Any, value: object = None) -> None:
        _random.Random.seed(self, value)
        vars(self)[_UNSEEDED] = value is None

    def setstate(self: Any, state: Any) -> None:
        _random.Random.setstate(self, state)
        vars(self)[_UNSEEDED] = False


@cache
def note_seeding() -> None:
    """Start noting how generators are seeded. Older ones count as seeded, except the shared."""
    system_bytes = vars(random)["_urandom"]

    def noted_bytes(size: int) -> bytes:
        drawn: bytes = system_bytes(size)
        if size == _ENTROPY_BYTES:
            _entropy.add(int.from_bytes(drawn))
        return drawn

    random.Random.__bases__ = _NotedSeeding, _random.Random
    vars(random)["_urandom"] = noted_bytes


def is_unseeded(value: Any) -> bool:
    """Say whether it is a generator whose state came from the system's entropy."""
    if isinstance(value, random.Random):
        otherwise = isinstance(value, random.SystemRandom) or bool(shared_module(value))
        return bool(vars(value).get(_UNSEEDED, otherwise))
    if not (numpy := sys.modules.get("numpy.random")):
        return False
    if isinstance(value, numpy.Generator | numpy.RandomState):
        is_shared = bool(shared_module(value))  # it may be older than our notes
        bits = value._bit_generator
        return bits._seed_seq is not None if is_shared else is_unseeded(bits)
    if isinstance(value, numpy.BitGenerator):
        if not is_unseeded(value._seed_seq):
            return False
        # `jumped` makes an unseeded one, and then gives it the state of another.
        part = _STREAMS.get(type(value).__name__)
        pair = value, type(value)(value._seed_seq)
        return not part or len({str(one.state["state"][part]) for one in pair}) == 1
    entropy = value.entropy if isinstance(value, numpy.SeedSequence) else None
    return isinstance(entropy, int) and entropy in _entropy


def shared_module(value: object) -> str:
    """Name the module whose own generator this is, if any."""
    for module, name in _SHARED.items():
        if value is not None and value is getattr(sys.modules.get(module), name, None):
            return module
    return ""


def recipe_in_job(value: Any) -> Recipe | None:
    """Say how a job gets its own generator in place of this one. None means a copy."""
    if module := shared_module(value):
        return attrgetter(_SHARED[module]), (sys.modules[module],)
    if not is_unseeded(value):
        return None
    bits = getattr(value, "_bit_generator", None)
    return type(value), () if bits is None else (bits,)


def seeded_states() -> dict[str, object]:
    """Get the state of each module's own generator that has been seeded."""
    states = {}
    for module, name in _SHARED.items():
        if (one := getattr(sys.modules.get(module), name, None)) and not is_unseeded(one):
            states[module] = one.getstate() if module == "random" else one.get_state(legacy=False)
    return states


def restoring(module: str, state: object) -> Callable[[], object]:
    """Make the call by which a job takes on one of the `seeded_states`."""
    method = "setstate" if module == "random" else "set_state"
    return partial(methodcaller(method, state), getattr(sys.modules[module], _SHARED[module]))
