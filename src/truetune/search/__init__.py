"""Ask/tell strategies. They touch no file and no device."""

from importlib import import_module

from truetune.core.errors import InputError, suggest
from truetune.search.strategy import StrategyFactory

STRATEGIES = {
    "auto": "auto:Auto",
    "exhaustive": "exhaustive:Exhaustive",
    "random": "random:Random",
    "evolution": "evolution:Evolution",
    "model": "shapes:guided",
}


def strategy_named(name: str) -> StrategyFactory:
    """Return a built-in strategy's factory, importing it on first use."""
    if name not in STRATEGIES:
        raise InputError(f"there is no strategy named {name}. {suggest(name, STRATEGIES)}")
    module, factory = STRATEGIES[name].split(":")
    found: StrategyFactory = getattr(import_module(f"{__name__}.{module}"), factory)
    return found
