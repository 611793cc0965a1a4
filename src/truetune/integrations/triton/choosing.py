"""Choosing the config for a key that an autotuner has not seen: from the store, by tuning, or by default."""

import gc
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import quantiles
from typing import Any

import torch

from truetune.backends.triton.call import Call
from truetune.backends.triton.internals import current_device, given_timer
from truetune.backends.triton.live import DeviceLost, LiveKernel
from truetune.backends.triton.live_runner import Untunable
from truetune.backends.triton.request import Checks, Request
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.workload import Workload
from truetune.engine.api import prepare
from truetune.engine.reuse import find_stored
from truetune.engine.run import run_job
from truetune.inputs.job import Job
from truetune.integrations.triton.configs import ConfigList, plain
from truetune.integrations.triton.outcome import TuningError, listing, report, warn
from truetune.integrations.triton.settings import Settings
from truetune.store import Store
from truetune.workers.local import LocalCluster, usable_cores

_NEIGHBOURS = 3


class Choice:
    """One call with a new key. `key` holds the key's values by name."""

    def __init__(
        self, tuner: Any, settings: Settings, key: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._tuner, self._settings, self._started = tuner, settings, time.monotonic()
        self.lacked_memory = False
        self._name = tuner.base_fn.__name__
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        try:
            self._configs = list(tuner.prune_configs(kwargs))
        finally:
            tuner.nargs = None
        if conflicts := {name for config in self._configs for name in config.kwargs} & kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}. The configs set these too.")
        self._listed = ConfigList(self._configs, tuner.configs, settings.space)
        self._workload = Workload(Config({name: plain(value) for name, value in key.items()}))
        self._kernel = self._live_kernel(args, kwargs, settings.checks)
        job = Job(self._kernel, self._listed.space, workloads=[self._workload], reference=settings.checks.reference)
        options = settings.options
        if settings.space is None and options.strategy == "auto" and not (options.budget or options.time_limit):
            options = replace(options, strategy="exhaustive")
        (self._problem,) = prepare(job, options, LocalCluster())

    def _live_kernel(self, args: Sequence[Any], kwargs: dict[str, Any], checks: Checks) -> LiveKernel:
        tuner, device = self._tuner, current_device()
        request = Request(
            kernel=tuner.fn,
            call=Call(tuner.arg_names, args, kwargs | {"warmup": False}, device),
            device=device,
            configs=self._listed,
            checks=checks,
            zeroed=() if tuner.user_defined_pre_hook else tuner.reset_to_zero,
            pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
            post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
            do_bench=given_timer(tuner),
            key_names=tuner.keys,
            hooked=any(config.pre_hook for config in self._configs),
        )
        cores = usable_cores()
        width = min(cores, self._listed.space.size or cores)
        if not checks.isolate:
            return LiveKernel(self._name, request, width)
        from truetune.integrations.triton.isolation import vetter

        return LiveKernel(self._name, request, width, vetter)

    def known(self) -> Any | None:
        """Return the stored pick or else the shipped one, with no work on the device."""
        picks, device = [], self._problem.devices[0]
        if self._settings.store_path.exists():
            try:
                with Store(self._settings.store_path, read_only=True) as store:
                    stored = find_stored(self._problem, store)
                    picks += [pick.best] if stored and (pick := stored.record().pick) else []
            except InputError as error:
                warn(f"{self._name}: {error}")
        fitting = [
            each
            for each in self._settings.shipped()
            if (each.name, each.workload) == (self._name, self._workload.values)
            and (each.device == device.name or (each.arch and each.arch == device.arch))
        ]
        picks += [each.config for each in sorted(fitting, key=lambda each: each.device != device.name)]
        return next((self._listed(pick) for pick in picks if pick is not None and pick in self._listed.space), None)

    def default(self) -> Any:
        """Return the first config that fits the device."""
        return next(filter(self._kernel.fits, self._configs), self._configs[0])

    def tune(self, earlier: Mapping[Config, Any]) -> tuple[Any, Result | None]:
        """Return the pick, with the result if there was a tuning. `earlier` holds this tuner's picks by workload."""
        nearest = sorted(earlier, key=self._distance)[:_NEIGHBOURS]
        first = [config for each in nearest if (config := self._listed.describe(earlier[each])) in self._listed.space]
        problem = replace(self._problem, options=replace(self._problem.options, first=first))
        with self._open_store() as store:
            result, reason = None, ""
            try:
                with self._kernel.building():
                    result = run_job(problem, store, LocalCluster(), self._started)
            except (MemoryError, torch.OutOfMemoryError):
                reason, self.lacked_memory = "there is too little free memory for copies of its tensors", True
            except Untunable as error:
                reason = str(error)
            except DeviceLost:
                raise TuningError(self._fault_message(store)) from None
            finished = [trial for trial in result.trials if not trial.status.never_finished] if result else []
            if self.lacked_memory and (known := self.known()):  # there is no room to check it again
                self.lacked_memory = False
                return known, None
            if not finished and (stored := find_stored(problem, store)):
                store.discard(stored)  # the cause may lie outside the kernel, and be mended
        if result is None:
            gc.collect()  # the error's frames held the copies
            warn(f"{self._name} was not tuned, as {reason}. Its first config runs, and nothing is stored.")
            return self.default(), None
        if not finished:
            raise TuningError(
                f"{self._name}: none of its {len(result.trials)} configs can run {listing(result.trials)}"
            )
        report(result, self._settings.is_strict)
        by_order = min(finished, key=lambda trial: self._listed.space.position(trial.config))
        return self._listed(by_order.config if result.best is None else result.best), result

    @property
    def workload(self) -> Config:
        return self._workload.values

    def timings(self, result: Result) -> dict[Any, list[float]]:
        """Return the median and the 20th and 80th percentiles in milliseconds, as Triton's tuner keeps them."""
        found = {}
        for trial in result.trials:
            samples = self._kernel.samples.get(trial.config) or list(trial.times.values())
            cuts = quantiles(samples, n=10, method="inclusive") if len(samples) > 1 else samples * 9
            passed = trial.status is Status.OK and cuts
            found[self._listed(trial.config)] = [1e3 * cuts[index] if passed else math.inf for index in (4, 1, 7)]
        return found

    def _open_store(self) -> Store:
        try:
            return Store(self._settings.store_path)
        except InputError as error:
            warn(f"{self._name}: its pick will not be kept. {error}")
            return Store()

    def _distance(self, other: Config) -> float:
        def apart(mine: Any, theirs: Any) -> float:
            sized = all(type(each) is int and each > 0 for each in (mine, theirs))
            return abs(math.log2(mine / theirs)) if sized else 4.0 * (mine != theirs)

        return sum(apart(value, other.get(name)) for name, value in self.workload.items())

    def _fault_message(self, store: Store) -> str:
        stored = find_stored(self._problem, store)
        crashed = [trial for trial in stored.record().trials if trial.status is Status.CRASHED] if stored else []
        return (
            f"{self._name}: a config faulted, and this process can no longer use the device {listing(crashed)}\n"
            "The next run skips that config. To survive such faults, pass isolate=True."
        )
