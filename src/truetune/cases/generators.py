"""Seeding the libraries' global generators, so that a recipe which draws from them gives the same case each time."""

import random
import secrets
import sys
from collections.abc import Mapping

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
