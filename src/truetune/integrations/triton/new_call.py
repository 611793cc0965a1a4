"""The slow path of a launch, for a call unlike the earlier ones. Its key may need a pick, and its pick a check."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import triton

from truetune.core.config import Config
from truetune.core.notices import Kind, Notice
from truetune.devices.torch.devices import is_capturing
from truetune.devices.torch.modes import plain_torch, same_random_numbers
from truetune.integrations.audit.record import is_auditing
from truetune.integrations.triton import startup
from truetune.integrations.triton.outcome import Outcome, TuningError, report
from truetune.integrations.triton.outlines import Outline
from truetune.integrations.triton.settings import TUNE, is_unchanged, tuning_is_on
from truetune.integrations.triton.state import Served, State, is_tuning_thread
from truetune.integrations.triton.watch import Doubt, Watch
from truetune.toolchain.triton.internals import current_device, reset_arguments, tell_equal_values_apart, tell_listener
from truetune.toolchain.triton.kernels import innermost

if TYPE_CHECKING:
    from truetune.integrations.triton.choosing import Choice


class NewCall:
    def __init__(self, tuner: Any, state: State, key: Any, outline: Outline, args: Any, kwargs: dict[str, Any]) -> None:
        self._tuner, self._state, self._key, self._outline = tuner, state, key, outline
        self._args, self._kwargs = args, kwargs
        self._name, self._settings = tuner.base_fn.__name__, state.settings(tuner)
        self._tuning_is_on = tuning_is_on()

    def config(self) -> Any:
        """Return a config whose check holds for this call. Failing that, return the first that fits."""
        tuner, state = self._tuner, self._state
        if given := self._given():
            return self._served(given)
        is_launch = not self._kwargs.get("warmup")
        may_check = is_launch and not is_tuning_thread()
        if self._key not in state.watches:
            startup.start(tuner, self._settings, may_check and self._tuning_is_on, self._args, self._kwargs)
            state.watches[self._key] = Watch(state.signature)
        self._watch = watch = state.watches[self._key]
        try:
            config = self._checked() if may_check and not is_capturing(current_device()) else self._without_a_check()
        except TuningError:
            self._distrust()
            raise
        if is_launch and not watch.has_launched:  # Triton resets on a key's first call alone
            watch.has_launched = True
            named = dict(zip(tuner.arg_names, self._args, strict=False))
            reset_arguments(tuner, named | self._kwargs | config.all_kwargs())
        return config

    def _given(self) -> Any | None:
        """Return a config that the user or a library has put in `cache`. If they removed our pick, forget it."""
        tuner, state, key = self._tuner, self._state, self._key
        if key in state.tuned and tuner.cache.get(key) is not state.tuned[key]:
            del state.tuned[key], state.watches[key]
        if key not in tuner.cache:
            theirs = state.keys.as_triton_has_it(tuner.keys, self._args, self._kwargs)
            if theirs in tuner.cache and theirs not in state.tuned:
                tuner.cache[key] = tuner.cache[theirs]
        return None if key in state.tuned else tuner.cache.get(key)

    def _served(self, config: Any, holds: Callable[[], bool] | None = None) -> Any:
        """Have later calls of this outline take the quick path. If the key has no pick, only until `TUNE` changes."""
        cached = self._tuner.cache.get(self._key)
        if holds is None and cached is None:
            holds = is_unchanged(TUNE)
        if self._key not in self._state.pending:
            self._state.serve(self._outline, Served(config, self._key, cached, holds))
        return config

    @functools.cached_property
    def _workload(self) -> Config:
        return self._state.keys.workload(self._tuner.keys, self._args, self._kwargs)

    @functools.cached_property
    def _choice(self) -> "Choice":
        from truetune.integrations.triton.choosing import Choice

        tuner, state, settings = self._tuner, self._state, self._settings
        if not state.is_interpreted and state.keys.has_look_alikes(tuner, self._args, self._kwargs):
            tell_equal_values_apart(innermost(tuner.fn))
        if self._tuning_is_on and settings.in_background:  # grids are worked out ahead, only for listed configs
            settings = replace(settings, space=None)
        with plain_torch(current_device()):
            return Choice(tuner, settings, self._workload, state.picks, state.refused, self._args, self._kwargs)

    def _first(self) -> Any:
        if self._watch.first is None:
            with plain_torch(current_device()):
                self._watch.first = self._choice.first()
        return self._watch.first

    def _without_a_check(self) -> Any:
        """Choose from what is already known. During a graph's capture, for one, no check may be launched."""
        watch = self._watch
        if config := watch.passed(self._outline, by_kind=True):
            return config
        if doubt := watch.doubt_on(self._outline):
            if doubt.config is None:
                self._warn_of_blanks()
            return doubt.config or self._first()
        stored = self._choice.trusted() if self._choice.is_alone else None
        return stored.config if stored else self._first()

    def _checked(self) -> Any:
        """Choose where launches are allowed: tune a new key, and check its pick on a call that needs it."""
        watch, outline, state = self._watch, self._outline, self._state
        if self._key in state.pending:
            self._collect()
        if not self._tuning_is_on and watch.pick is None and not watch.was_looked_up:
            self._offer()
        if self._tuning_is_on and self._key not in state.tuned:
            return self._advance() or self._first()
        if watch.pick is None:
            return self._served(self._first())
        if config := watch.passed(outline):
            return self._served(config)
        if (doubt := watch.doubt_on(outline)) and (config := self._in_doubt(doubt)):
            return config
        return self._advance() or (doubt and doubt.config) or self._first()

    def _in_doubt(self, doubt: Doubt) -> Any | None:
        """Return the config for a call whose check was inconclusive, or None if it is time to repeat that check."""
        if doubt.is_stuck:
            self._warn_of_blanks()
        if doubt.skips_look():
            return self._served(doubt.config or self._first(), doubt.skips_look)
        if doubt.is_worth_a_check(self._tuner.fn, self._args, self._kwargs):
            return None
        if doubt.outline == self._outline:  # the call has the very blanks on which this config passed
            return doubt.outcome.config
        return doubt.config or self._first()

    def _warn_of_blanks(self) -> None:
        self._state.warn_once(Notice(Kind.ONLY_VOID_CALLS, kernel=self._name))

    def _offer(self) -> None:
        """With tuning off, take the nearest pick that is stored or shipped."""
        self._watch.was_looked_up = True
        with plain_torch(current_device()):
            if self._choice.is_alone and (stored := self._choice.trusted()):
                self._watch.note(stored, self._outline)
                return
            offer = self._choice.nearest()
        if offer.config:
            self._watch.offer(offer.config)
            self._watch.refused = offer.refused
        if offer.description:
            label = self._workload.label
            notice = Notice(Kind.TUNING_OFF, kernel=self._name, workload=label, config=offer.description)
            self._state.warn_once(notice, by_kind=True)

    def _collect(self) -> None:
        """Take the outcome of the key's work in the background, if that has ended."""
        state, key = self._state, self._key
        if state.pending[key][0].is_done:
            tuning, workload, outline = state.pending.pop(key)
            state.must_wait.add(key)  # an error is raised once, and then again by a tuning in the foreground
            if outcome := tuning.outcome():
                self._adopt(outcome, workload, outline)
                state.must_wait.remove(key)

    def _advance(self) -> Any | None:
        """Tune the key or check its pick, and return the config that passed. None leaves that to the background."""
        state, key = self._state, self._key
        in_background = self._tuning_is_on and self._settings.in_background and key not in state.must_wait
        is_busy = state.background and state.background.running and self._watch.has_launched
        if key in state.pending or (in_background and is_busy):
            return None
        state.must_wait.discard(key)
        choice = self._choice
        with plain_torch(current_device()):
            outcome = choice.trusted() if choice.is_alone and not self._watch.is_proved else None
            if outcome is None and in_background and choice.is_alone and self._begin():
                return None
            outcome = outcome or self._in_the_foreground()
        self._adopt(outcome, self._workload, self._outline)
        return outcome.config

    def _begin(self) -> bool:
        """Begin the work in the background, or leave that to a later call. Return False if it cannot be done there."""
        from truetune.integrations.triton.background import Background

        state, watch = self._state, self._watch
        state.background, meanwhile = Background, self._first()
        with Background.starting:
            if Background.running is None:
                tuning = Background(self._choice, meanwhile, watch if watch.is_proved else None)
                if tuning.is_done and tuning.outcome() is None:
                    return False
                state.pending[self._key] = tuning, self._workload, self._outline
        return True

    def _in_the_foreground(self) -> Outcome:
        from truetune.integrations.triton.ranks import agreed
        from truetune.integrations.triton.tuning import Tuning

        choice, watch = self._choice, self._watch
        is_first = self._tuning_is_on and self._key not in self._state.tuned
        may_time = is_first or (self._tuning_is_on and choice.is_alone)  # one rank alone must not tune again
        tunes_afresh = is_first or (may_time and not watch.is_proved)
        tune = Tuning(choice, None if tunes_afresh else watch, may_time).run
        with same_random_numbers(choice.request.device) if choice.request.runs_users_code else nullcontext():
            if is_first and self._settings.group is not None:
                return agreed(choice, lambda: choice.trusted() or tune())
            return tune()

    def _distrust(self) -> None:
        """After a failed check, let the pick serve only the outlines that it has passed on, and not their kinds."""
        if self._watch.pick:
            self._watch.offer(self._watch.pick)
        self._state.served.clear()

    def _adopt(self, outcome: Outcome, workload: Config, outline: Outline) -> None:
        """Report an outcome, and take its config as the key's pick."""
        tuner, state, key, watch = self._tuner, self._state, self._key, self._watch
        result = outcome.result
        was_timed = result is not None and not outcome.is_stored
        is_news = self._tuning_is_on and (key not in state.tuned or was_timed)
        if result and not outcome.is_unchecked:
            report(result, self._settings)
        for notice in outcome.notices:
            state.warn_once(notice)
        watch.note(outcome, outline)
        state.served.clear()
        state.refused |= outcome.refused or set()
        if self._tuning_is_on:
            tuner.cache[key] = state.tuned[key] = state.picks[workload] = watch.pick
        if is_news:
            tuner.bench_time, tuner.result, tuner.configs_timings = outcome.seconds, result, outcome.timings
            self._announce(outcome)

    def _announce(self, outcome: Outcome) -> None:
        """Tell of a new pick: to open audits, to Triton's listener and, as Triton would, on standard output."""
        tuner, result, name = self._tuner, outcome.result, self._name
        if result and is_auditing() and not outcome.on_live_tensors:
            from truetune.integrations.audit.autotuners import enter_pick

            seconds = result.seconds.get("time", 0.0)
            kind = "user" if self._settings.origin else "truetune"
            enter_pick(kind, tuner, outcome.timings, outcome.config, self._args, self._kwargs, seconds)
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
