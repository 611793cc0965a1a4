"""Seeding the libraries' global generators, so that a recipe or a call that draws from them repeats itself."""

import random
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy.random

from truetune.keys.digest import digest


def callers_states() -> dict[str, str]:
    """Return a hash of each generator's state here, so that a program which seeds one gets the same cases again."""
    states = {
        "random": digest(random.getstate()),
        "numpy": digest(numpy.random.get_state()),
        "torch": secrets.token_hex(),
    }
    if torch := sys.modules.get("torch"):
        states["torch"] = digest(torch.get_rng_state(), torch.cuda.is_initialized() and torch.cuda.initial_seed())
    return states


def seed_generators(states: Mapping[str, str], draw: object) -> None:
    """Each value of `draw` gives other numbers."""
    seeds = {name: int(digest(state, draw)[:8], 16) for name, state in (*states.items(), ("cupy", ""))}
    random.seed(seeds["random"])
    numpy.random.seed(seeds["numpy"])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seeds["torch"])
    if (cupy := sys.modules.get("cupy")) and cupy.is_available():
        cupy.random.seed(seeds["cupy"])


def seed_for_call() -> None:
    """Give every call the same draws. This runs hundreds of times for a verdict, so it must be quick."""
    random.seed(0)
    numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(0)
    if "cupy" in sys.modules and _cupy_can_draw():
        sys.modules["cupy"].random.get_random_state().seed(0)  # `cupy.random.seed` may make a new generator


@cache
def _cupy_can_draw() -> bool:
    try:
        sys.modules["cupy"].random.get_random_state().seed(0)
    except Exception:  # there is no GPU, or no cuRAND
        return False
    return True


@contextmanager
def same_draws() -> Iterator[None]:
    """Give the block the draws of a call. Afterwards, the generators of Python, NumPy and torch are as they were."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        seed_for_call()
        yield
