"""The launch that replaces that of Triton's autotuner. A call like an earlier one takes a dictionary look-up."""

from contextlib import nullcontext
from typing import Any

from truetune.integrations.programs.trials import trials
from truetune.integrations.triton.collector import rare_full_collections
from truetune.integrations.triton.new_call import NewCall
from truetune.integrations.triton.outlines import Outline, outline_of
from truetune.integrations.triton.state import STATE, Served, State


def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch with the pick for the call's key, finding and checking that first if need be."""
    state = self.__dict__.get(STATE) or self.__dict__.setdefault(STATE, State(self, None))
    config = self.best_config = config_for(self, state, args, kwargs) if len(self.configs) > 1 else self.configs[0]
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **settings})
    if state.is_interpreted:
        with state.lock():
            return self.fn.run(*args, **kwargs, **settings)
    return self.fn.run(*args, **kwargs, **settings)


def config_for(tuner: Any, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the `triton.Config` that a call is to run."""
    if state.background and (tuning := state.background.running):
        with state.lock() if state.is_interpreted else nullcontext():
            tuning.lend()
    outline = outline_of(args, kwargs)
    if served := state.served.get(outline):
        config, key, cached, holds = served
        if tuner.cache.get(key) is cached and (holds is None or holds()):
            return config
    key = state.keys.of(tuner.keys, args, kwargs)
    if config := _for_a_known_kind(tuner, state, key, outline):
        return config
    with state.lock(), rare_full_collections(), trials():
        return NewCall(tuner, state, key, outline, args, kwargs).config()


def _for_a_known_kind(tuner: Any, state: State, key: Any, outline: Outline) -> Any | None:
    """Return the pick for a new outline of a kind that has passed. It must be quick: a seed may change on each call."""
    cached, watch = tuner.cache.get(key), state.watches.get(key)
    if cached is None or not watch or cached is not state.tuned.get(key) or key in state.pending:
        return None
    config = watch.passed(outline) if watch.has_launched else None
    if config:
        state.serve(outline, Served(config, key, cached, None))
    return config
