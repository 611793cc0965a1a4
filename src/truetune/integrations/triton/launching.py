"""The launch that replaces that of Triton's autotuner, and how it comes by a config for each key."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import triton

from truetune.backends.triton.internals import (
    current_device,
    interpreting,
    reset_arguments,
    tell_equal_values_apart,
    tell_listener,
)
from truetune.backends.triton.pace import THREAD_NAME
from truetune.backends.triton.sources import innermost
from truetune.core.config import Config
from truetune.devices.torch.devices import is_capturing
from truetune.devices.torch.modes import plain_torch, same_random_numbers
from truetune.integrations.audit.record import is_auditing
from truetune.integrations.triton import startup
from truetune.integrations.triton.collector import rare_full_collections
from truetune.integrations.triton.keys import Keys
from truetune.integrations.triton.outcome import Outcome, report, warn
from truetune.integrations.triton.outlines import outline_of
from truetune.integrations.triton.settings import Settings, tuning_is_on
from truetune.integrations.triton.watch import Watch

if TYPE_CHECKING:
    from truetune.integrations.triton.background import Background
    from truetune.integrations.triton.choosing import Choice

STATE = "_truetune"  # the attribute of an autotuner that holds its `State`
patch_settings = Settings()  # for the autotuners that `patch_triton` reaches
_INTERPRETER = threading.RLock()  # it keeps its state in globals, so its launches take turns


class State:
    """What we keep beside an autotuner's own attributes. The dictionaries are by key."""

    def __init__(self, tuner: Any, settings: Settings | None) -> None:
        self._settings, self._listed = settings, tuner.configs
        self.keys = Keys(tuner, settings.buckets if settings else {})
        self.is_interpreted = interpreting()
        self._lock = _INTERPRETER if self.is_interpreted else threading.RLock()
        self.untuned: dict[Any, Any] = {}  # what runs until there is a pick
        self.tuned: set[Any] = set()  # those that we have put in the tuner's `cache`
        self.watches: dict[Any, Watch] = {}
        self.pending: dict[Any, tuple[Background, Config, Any]] = {}  # with the workload and outline of its call
        self.must_wait: set[Any] = set()  # those that cannot be tuned in the background
        self.background: type[Background] | None = None  # set once its calls lend their time
        self.picks: dict[Config, Any] = {}  # by workload
        self._said: set[str] = set()

    def settings(self, tuner: Any) -> Settings:
        settings = self._settings or patch_settings
        return settings if tuner.configs is self._listed else replace(settings, space=None)

    def doubts(self, key: Any, args: Any, kwargs: Any) -> bool:
        """Return whether a call may need a check, or may find one finished, before it runs its key's pick."""
        watch = self.watches.get(key)
        return watch is not None and (key in self.pending or not watch.covers(args, kwargs))

    def lock(self) -> AbstractContextManager[Any]:
        """A reference or a hook may launch a tuned kernel in a turn that a caller lends, while holding this."""
        return nullcontext() if _is_tuning_thread() else self._lock

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warn(message)

    def __deepcopy__(self, memo: Any) -> "State":
        return self


def _is_tuning_thread() -> bool:
    return threading.current_thread().name == THREAD_NAME


def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch with the pick for the call's key, finding that first if need be."""
    state = self.__dict__.get(STATE) or self.__dict__.setdefault(STATE, State(self, None))
    if len(self.configs) > 1:
        if state.background and (tuning := state.background.running):
            with state.lock() if state.is_interpreted else nullcontext():
                tuning.lend()
        key = state.keys.of(self.keys, args, kwargs)
        config = self.cache.get(key)
        if config is None or (state.watches and state.doubts(key, args, kwargs)):
            with state.lock(), rare_full_collections():
                config = _Call(self, state, key, args, kwargs).config()
    else:
        config = self.configs[0]
    self.best_config = config
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **settings})
    if state.is_interpreted:
        with state.lock():
            return self.fn.run(*args, **kwargs, **settings)
    return self.fn.run(*args, **kwargs, **settings)


class _Call:
    """A call whose key has no pick, or one that may need a further check."""

    def __init__(self, tuner: Any, state: State, key: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._tuner, self._state, self._key, self._args, self._kwargs = tuner, state, key, args, kwargs
        self._name, self._settings = tuner.base_fn.__name__, state.settings(tuner)

    def config(self) -> Any:
        tuner, state, key = self._tuner, self._state, self._key
        if key not in tuner.cache:
            self._take_a_given_pick()
        is_first, is_launch = key not in tuner.cache and key not in state.untuned, not self._kwargs.get("warmup")
        may_tune = tuning_is_on() and is_launch and not _is_tuning_thread()
        if is_first:
            startup.start(tuner, self._settings, may_tune, self._args, self._kwargs)
        is_captured = is_capturing(current_device())
        if may_tune and not is_captured:
            self._advance()
        if (watch := state.watches.get(key)) and (watch.is_stuck or (is_captured and watch.is_unverified)):
            said = "its pick is unverified, since its inputs or outputs have only been empty, zero or NaN"
            state.warn_once("void", f"{self._name}: {said}. Warm it up on real values.")
        config = tuner.cache.get(key) or self._untuned()
        if is_first and not is_launch:
            state.untuned.pop(key, None)
        elif is_first:  # Triton resets on a key's first call alone
            reset_arguments(
                tuner, dict(zip(tuner.arg_names, self._args, strict=False)) | self._kwargs | config.all_kwargs()
            )
        return config

    def _take_a_given_pick(self) -> None:
        """Others may fill `cache` or clear it, as with Triton's tuner."""
        tuner, state = self._tuner, self._state
        state.watches.pop(self._key, None)
        given = state.keys.as_triton_has_it(tuner.keys, self._args, self._kwargs)
        if given in tuner.cache and given not in state.tuned:
            tuner.cache[self._key] = tuner.cache[given]
            state.tuned.add(self._key)

    @functools.cached_property
    def _workload(self) -> Config:
        return self._state.keys.workload(self._tuner.keys, self._args, self._kwargs)

    def _choice(self, settings: Settings) -> "Choice":
        from truetune.integrations.triton.choosing import Choice

        if not self._state.is_interpreted and self._state.keys.has_look_alikes(self._tuner, self._args, self._kwargs):
            tell_equal_values_apart(innermost(self._tuner.fn))
        return Choice(self._tuner, settings, self._workload, self._state.picks, self._args, self._kwargs)

    def _untuned(self) -> Any:
        state, key = self._state, self._key
        if key not in state.untuned:
            with plain_torch(current_device()):
                state.untuned[key], what = self._choice(self._settings).untuned()
            if what and not tuning_is_on():
                said = f"tuning is off, and {self._workload.label} has no verified pick, so it runs {what}"
                state.warn_once("off", f"{self._name}: {said}. This is said once for each kernel.")
        return state.untuned[key]

    def _advance(self) -> None:
        """Take a pick from the store, tune, or begin or end a tuning in the background."""
        tuner, state, key = self._tuner, self._state, self._key
        if key in state.pending:
            if not state.pending[key][0].is_done:
                return
            tuning, workload, checked = state.pending.pop(key)
            state.must_wait.add(key)  # an error is raised once, and then again by a tuning in the foreground
            if outcome := tuning.outcome():
                state.must_wait.remove(key)
                self._adopt(outcome, workload, checked)
                return
        in_background = self._settings.in_background and key not in state.must_wait
        is_served = key in state.untuned or key in tuner.cache
        if in_background and is_served and state.background and state.background.running:
            return  # it waits for another key's tuning to end
        watch = state.watches.get(key)
        if (
            key in tuner.cache
            and key not in state.must_wait
            and not (watch and watch.is_due(tuner.fn, self._args, self._kwargs))
        ):
            return
        state.must_wait.discard(key)
        with plain_torch(current_device()):
            choice = self._choice(replace(self._settings, space=None) if in_background else self._settings)
            alone = not choice.is_collective and self._settings.group is None
            outcome = choice.trusted() if alone else None
            if outcome is None and in_background and alone and self._begin(choice):
                return
            outcome = outcome or self._tuned(choice)
        self._adopt(outcome, self._workload, outline_of(self._args, self._kwargs) if alone else None)

    def _begin(self, choice: "Choice") -> bool:
        """Begin a tuning in the background, or leave that to a later call. Return False if there can be none."""
        from truetune.integrations.triton.background import Background

        state, key = self._state, self._key
        state.background, meanwhile = Background, self._tuner.cache.get(key) or self._untuned()
        with Background.starting:
            if Background.running is None:
                tuning = Background(choice, meanwhile)
                if tuning.is_done and tuning.outcome() is None:
                    return False
                state.pending[key] = tuning, self._workload, outline_of(self._args, self._kwargs)
        return True

    def _tuned(self, choice: "Choice") -> Outcome:
        from truetune.integrations.triton.ranks import agreed
        from truetune.integrations.triton.tuning import Tuning

        request = choice.request
        tune = functools.partial(Tuning(choice).run, self._tuner.cache.get(self._key))
        with same_random_numbers(request.device) if request.runs_users_code else nullcontext():
            return tune() if self._settings.group is None else agreed(choice, lambda: choice.trusted() or tune())

    def _adopt(self, outcome: Outcome, workload: Config, checked: Any) -> None:
        """`checked` is the outline of the call that was tuned, or None where one rank alone must not check again."""
        tuner, state, key, result = self._tuner, self._state, self._key, outcome.result
        is_news = key not in tuner.cache or not (result is None or outcome.is_stored)
        if result:
            report(result, self._settings.is_strict)
        for message in outcome.warnings:
            state.warn_once(message, message)
        tuner.cache[key] = state.picks[workload] = outcome.config
        state.untuned.pop(key, None)
        state.tuned.add(key)
        watch = state.watches.pop(key, None) or Watch()
        if checked is not None and watch.note(outcome, checked):
            state.watches[key] = watch
        elif outcome.is_void:
            state.warn_once(
                "void", f"{self._name}: its pick is unverified, as the call's values were empty, zero or NaN."
            )
        if is_news:
            tuner.bench_time, tuner.result, tuner.configs_timings = outcome.seconds, result, outcome.timings
            self._announce(outcome)

    def _announce(self, outcome: Outcome) -> None:
        tuner, result, name = self._tuner, outcome.result, self._name
        if result and is_auditing() and not outcome.on_live_tensors:
            from truetune.integrations.audit.autotuners import enter_pick

            seconds = result.seconds.get("time", 0.0)
            enter_pick("truetune", tuner, outcome.timings, outcome.config, self._args, self._kwargs, seconds)
        tell_listener(
            fn=innermost(tuner.fn),
            key=self._key,
            best_config=outcome.config,
            configs_timings=outcome.timings,
            duration=None if outcome.is_stored else outcome.seconds,
            cache_hit=outcome.is_stored,
        )
        if triton.knobs.autotuning.print:
            for trial in result.trials if result else ():
                print(
                    f"Autotuning kernel {name} with config {trial.config.label}: {trial.status} {trial.detail}".rstrip()
                )
            print(f"Triton autotuning for function {name},\nwith key as {self._key},")
            print(f"finished after {outcome.seconds:.2f}s,\nbest config selected: {outcome.config};")
