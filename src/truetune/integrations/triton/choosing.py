"""The configs that a call can get without any trial: a stored pick, a shipped one, or the first that fits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
import triton

from truetune.backends.triton.collectives import has_peers, involves_peers
from truetune.backends.triton.identity import (
    call_fingerprint,
    first_interpreted_fingerprint,
    kernel_fingerprint,
    request_fingerprint,
)
from truetune.backends.triton.request import Request
from truetune.capture.call import LiveCall
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.patching import replaced
from truetune.core.result import Result
from truetune.devices.torch.devices import name_of
from truetune.integrations.triton.configs import ConfigList
from truetune.integrations.triton.outcome import Outcome, refused_among, timings_of, warn
from truetune.integrations.triton.settings import TunerSettings
from truetune.keys.digest import digest
from truetune.stats.summary import summarize
from truetune.store import Store
from truetune.store.calls import checked_on
from truetune.store.workloads import Wanted, distance
from truetune.toolchain.triton import internals

_CHECKS = 2  # raise it when the checks grow stricter, so that calls which passed the old ones are checked again
_NEAREST = 8  # picks that are tried for a fit


class _Known(NamedTuple):
    """A pick from the store, from this process or from a shipped file."""

    workload: Mapping[str, Any]
    config: Config
    refused: frozenset[Config] = frozenset()  # the configs that failed where it was tuned
    is_outdated: bool = False


class Offer(NamedTuple):
    """A `triton.Config` that may run once it has been checked."""

    config: Any
    description: str  # for the warning. It is empty if the config is the key's own pick
    refused: frozenset[Config] = frozenset()


class Choice:
    """A call with the configs that are left to choose from after pruning.

    `workload` holds the key's values by name. `earlier` are this tuner's picks, and `refused` its failed configs.
    """

    def __init__(
        self,
        tuner: Any,
        settings: TunerSettings,
        workload: Config,
        earlier: Mapping[Config, Any],
        refused: Iterable[Config],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.name, self.settings, self.workload = tuner.base_fn.__name__, settings, workload
        self.configs = _pruned(tuner, args, kwargs)
        if conflicts := {name for config in self.configs for name in config.all_kwargs()} & kwargs.keys():
            raise InputError(
                f"{self.name}: Conflicting meta-parameters: {', '.join(sorted(conflicts))}. The configs set these too. "
                "Leave them out of the launch, and give their values in the configs."
            )
        self._source = kernel_fingerprint(settings.origin or tuner.fn)
        self.listed = ConfigList(self.configs, tuner.configs, settings.space)
        self.request = self._request(tuner, args, kwargs)
        self._earlier = dict(earlier)
        self._refused = frozenset(refused)
        # Ranks that time together must all do so, and not all may have a stored pick.
        self.is_collective = bool(self.request.in_step or (self.request.do_bench and has_peers()))
        self.is_alone = not self.is_collective and settings.group is None  # no other rank has a part in the choice
        self.may_reuse = not self.is_collective or bool(tuner.cache_results)  # a stored pick

    def _request(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Request:
        device = internals.current_device()
        call = LiveCall.of(tuner.fn, args, kwargs | {"warmup": False}, device)
        pre_hook = tuner.pre_hook if tuner.user_defined_pre_hook else None
        post_hook = tuner.post_hook if tuner.user_defined_post_hook else None
        hooks, named = {config.pre_hook for config in self.configs} - {None}, call.named()
        return Request(
            kernel=tuner.fn,
            source=self._source,
            call=call,
            device=device,
            configs=self.listed,
            checks=self.settings.checks,
            zeroed=() if pre_hook else [name for name in tuner.reset_to_zero if named.get(name) is not None],
            pre_hook=pre_hook,
            post_hook=post_hook,
            do_bench=internals.given_timer(tuner),
            key_names=tuner.keys,
            hooked=bool(hooks),
            restored=tuner.restore_value,
            in_step=involves_peers(tuner.fn, call, [*hooks, pre_hook, post_hook]),
        )

    @cached_property
    def _request_key(self) -> str:
        return request_fingerprint(self.request)

    @cached_property
    def call_key(self) -> str:
        """Two calls share this key if a check of one holds for the other, whatever their tensors hold."""
        options, request = self.settings.options, self.request
        strategy = options.strategy
        if not isinstance(strategy, str):
            strategy = getattr(strategy, "__name__", None) or type(strategy).__name__
        search = strategy, options.budget, options.trial_timeout
        kernel = self.name, self.settings.origin is None, self._request_key
        job = kernel, name_of(request.device), self.workload.key, self.listed.fingerprint(), search
        return digest(_CHECKS, job, call_fingerprint(request.call))

    def trusted(self) -> Outcome | None:
        """Return the stored pick if it was checked on these very shapes and scalars."""
        settings = self.settings
        if not (self.may_reuse and settings.store_path.exists()) or settings.is_strict or settings.checks.reference:
            return None
        try:
            record = checked_on(settings.store_path, self.call_key)
        except InputError:  # the tuning says what is wrong with the store
            return None
        if not (record and record.pick and record.pick.request and record.pick.best in self.listed.space):
            return None
        return self.outcome(record.pick.best, summarize(record))

    def outcome(self, pick: Any, result: Result, samples: Mapping[Config, Sequence[float]] = {}) -> Outcome:
        timings = {self.listed(config): each for config, each in timings_of(result, samples).items()}
        return Outcome(self.listed(pick), result, timings, refused=refused_among(result.trials))

    def neighbours(self) -> list[Config]:
        """Return this tuner's picks for the nearest other keys, the nearest first."""
        return [each.config for each in self._nearest_earlier]

    @cached_property
    def _nearest_earlier(self) -> list[_Known]:
        by_distance = sorted(self._earlier, key=self._distance)
        known = (_Known(each, self.listed.describe(self._earlier[each])) for each in by_distance)
        return list(islice((each for each in known if each.config in self.listed.space), _NEAREST))

    def first(self) -> Any:
        """Return the first config that fits, passing over those that are known to have failed under any key."""
        refused = self._refused | {self.listed.completed(config) for each in self._known for config in each.refused}
        sound_first = sorted(self.configs, key=lambda config: self.listed.describe(config) in refused)
        return next(filter(self._fits, sound_first), sound_first[0])

    def nearest(self) -> Offer:
        """Return the pick of the nearest key, preferring those that were tuned for the kernel as it is now."""
        by_distance = sorted(self._known, key=lambda each: (each.is_outdated, self._distance(each.workload)))
        known = (each._replace(config=self.listed.completed(each.config)) for each in by_distance)
        for pick in islice((each for each in known if each.config in self.listed.space), _NEAREST):
            if self._fits(config := self.listed(pick.config)):
                if pick.is_outdated:
                    return Offer(config, "a pick for another source or compiler, where that passes its check")
                if self._distance(pick.workload):
                    return Offer(config, f"the pick for {Config(pick.workload).label}, where that passes its check")
                return Offer(config, "", pick.refused)
        return Offer(None, "its first config")

    def own_pick(self) -> Any | None:
        """Return the pick that is known for this very key and source, if there is one."""
        offer = self.nearest()
        return None if offer.description else offer.config

    @cached_property
    def _sources(self) -> list[str]:
        """The hashes by which a store or a file of picks may name the kernel as it is now."""
        if internals.interpreting():
            return [self._source, first_interpreted_fingerprint(self.request.kernel)]
        return [self._source]

    @cached_property
    def _known(self) -> list[_Known]:
        """The stored picks, this process's, and the shipped ones. That order decides among equally near ones."""
        device, settings = self.request.device, self.settings
        known: list[_Known] = []
        if settings.store_path.exists():
            try:
                known += self._stored_picks(name_of(device))
            except InputError as error:
                warn(Notice(Kind.STORE_UNREADABLE, kernel=self.name, error=str(error)))
        known += self._nearest_earlier
        if shipped := [each for each in settings.shipped() if each.name == self.name]:
            is_nvidia = device.type == "cuda" and torch.version.hip is None
            arch = "{}.{}".format(*torch.cuda.get_device_capability(device)) if is_nvidia else None
            own = [each for each in shipped if each.device == name_of(device)]
            alike = [each for each in shipped if each.arch == arch]
            sources = "", *self._sources
            known += [
                _Known(each.workload, each.config, frozenset(each.wrong), each.source not in sources)
                for each in own + alike
            ]
        return known

    def _stored_picks(self, device: str) -> Iterator[_Known]:
        with Store(self.settings.store_path, read_only=True) as store:
            for source in self._sources:
                wanted = Wanted(self.name, device, source, self.workload, self._request_key)
                for job, workload in store.nearest(wanted, _NEAREST):
                    record = job.record()
                    if record.pick and record.pick.best is not None:
                        yield _Known(workload, record.pick.best, refused_among(record.trials))

    def _fits(self, config: Any) -> bool:
        """Return whether a `triton.Config` compiles and loads. Its hook runs, unless other ranks take part in that."""
        try:
            if not (internals.interpreting() or (config.pre_hook and self.request.in_step)):
                internals.load(self.request.compile(config))
        except triton.TritonError:
            return False
        return True

    def _distance(self, other: Mapping[str, Any]) -> float:
        return distance(self.workload, other)


def _pruned(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    with replaced(tuner, "nargs", dict(zip(tuner.arg_names, args, strict=False))):
        if configs := list(tuner.prune_configs(kwargs)):
            return configs
        if not tuner.perf_model:
            raise InputError(
                f"{tuner.base_fn.__name__}: early_config_prune left no config. It must return at least one."
            )
        with replaced(tuner, "configs_top_k", 1):  # a share that rounds down to none keeps one, as from Triton 3.9 on
            return list(tuner.prune_configs(kwargs))
