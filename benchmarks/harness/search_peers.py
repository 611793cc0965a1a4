"""Other tuners' searches over a recorded space, with their default options. Each returns the configs it tried."""

import contextlib
import io
import random
import warnings
from functools import cache
from types import SimpleNamespace

import numpy as np

from truetune.core.config import Config

KERNEL_TUNER = ("genetic_algorithm", "hybrid_vndx", "adaptive_tabu_greywolf")


def _values(space):
    return {name: sorted(values) for name, values in space.space.parameters.items()}


@cache
def _searchspace(space):
    from constraint import FunctionConstraint
    from kernel_tuner.searchspace import Searchspace

    times = {tuple(config.values()): seconds for config, seconds in space.times.items()}
    rule = FunctionConstraint(lambda *values: values in times)
    return Searchspace(_values(space), [rule], 10**9), times


def kernel_tuner(strategy, budget, space, seed):
    """Run one of Kernel Tuner's strategies as `tune_kernel` does, with a runner that looks times up."""
    from kernel_tuner import util
    from kernel_tuner.interface import Options, strategy_map

    (searchspace, times), names, tried = _searchspace(space), list(space.space.parameters), {}
    options = Options(
        tune_params=searchspace.tune_params,
        restrictions=searchspace.restrictions,
        strategy_options=Options(max_fevals=budget),
        max_fevals=budget,
        budget=util.TuningBudget(None, budget),
        objective=["time"],
        objective_higher_is_better=[False],
        verbose=False,
    )

    def look_up(values):
        if options.budget.is_done():
            return None
        options.budget.add_evaluations(int(values not in tried))
        tried[values] = config = Config(zip(names, values, strict=True))
        seconds = times[values]
        return {**config, **({"time": seconds * 1000} if seconds else {"__error__": util.RuntimeFailedConfig()})}

    runner = SimpleNamespace(
        run=lambda batch, options: [look_up(tuple(values)) for values in batch], add_strategy_time=lambda seconds: None
    )
    random.seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        strategy_map[strategy].tune(searchspace, runner, options)
    return list(tried.values())


def tpe(budget, space, seed):
    """Run Optuna's TPE over value ranks. It knows no rules, so each proposal moves to the nearest untried config."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values, configs = _values(space), list(space.times)
    ranks = np.array([[values[name].index(value) for name, value in config.items()] for config in configs])
    spans = np.array([len(each) - 1 for each in values.values()])
    ranges = {name: optuna.distributions.IntDistribution(0, len(each) - 1) for name, each in values.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    worst, tried = 2 * max(filter(None, space.times.values())), []
    for _ in range(budget):
        trial = study.ask(ranges)
        distances = (np.abs(ranks - [trial.params[name] for name in values]) / spans).sum(axis=1)
        distances[tried] = np.inf
        tried.append(int(distances.argmin()))
        study.tell(trial, space.times[configs[tried[-1]]] or worst)
    return [configs[index] for index in tried]
