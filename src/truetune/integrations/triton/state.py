"""What truetune keeps for each autotuner, besides Triton's own attributes."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune.backends.triton.pace import THREAD_NAME
from truetune.core.config import Config
from truetune.core.notices import Kind, Notice
from truetune.integrations.triton.keys import KeyMaker
from truetune.integrations.triton.outcome import warn
from truetune.integrations.triton.outlines import Outline, Signature
from truetune.integrations.triton.settings import TunerSettings
from truetune.integrations.triton.watch import MOST_REMEMBERED, Watch
from truetune.toolchain.triton.internals import interpreting
from truetune.toolchain.triton.kernels import constexpr_names

if TYPE_CHECKING:
    from truetune.integrations.triton.background import Background

STATE = "_truetune"  # the attribute of an autotuner that holds its `State`
patch_settings = TunerSettings()  # for the autotuners that `patch_triton` reaches
_INTERPRETER = threading.RLock()  # it keeps its state in globals, so its launches take turns


class Served(NamedTuple):
    """The config for calls of one outline, for as long as the tuner's `cache` has `cached` under `key`."""

    config: Any
    key: Any
    cached: Any
    holds: Callable[[], bool] | None  # a further condition, which is asked on each call


class State:
    """An autotuner's state. The dictionaries and sets are by the tuner's key, unless they say otherwise."""

    def __init__(self, tuner: Any, settings: TunerSettings | None) -> None:
        self._settings, self._listed = settings, tuner.configs
        self.keys = KeyMaker(tuner, settings.buckets if settings else {})
        self.signature = Signature(tuner.arg_names, constexpr_names(tuner.fn))
        self.is_interpreted = interpreting()
        self._lock = _INTERPRETER if self.is_interpreted else threading.RLock()
        self.served: dict[Outline, Served] = {}  # by outline: all that a repeated call looks at
        self.watches: dict[Any, Watch] = {}
        self.tuned: dict[Any, Any] = {}  # what we have put in the tuner's `cache`
        self.pending: dict[Any, tuple[Background, Config, Outline]] = {}  # with the workload and outline of its call
        self.must_wait: set[Any] = set()  # the keys whose tuning failed in the background, or cannot run there
        self.background: type[Background] | None = None  # the class, once it has been imported for a key of this tuner
        self.picks: dict[Config, Any] = {}  # by workload
        self.refused: set[Config] = set()  # the configs that have failed under any key
        self._said: set[Notice | Kind] = set()

    def settings(self, tuner: Any) -> TunerSettings:
        """If the user has replaced the tuner's `configs`, those are searched, and no longer the decorator's space."""
        settings = self._settings or patch_settings
        return settings if tuner.configs is self._listed else replace(settings, space=None)

    def serve(self, outline: Outline, served: Served) -> None:
        if len(self.served) >= MOST_REMEMBERED:
            self.served.clear()
        self.served[outline] = served

    def lock(self) -> AbstractContextManager[Any]:
        """The background thread skips this lock: the caller may hold it while waiting for that thread."""
        return nullcontext() if is_tuning_thread() else self._lock

    def warn_once(self, notice: Notice, by_kind: bool = False) -> None:
        """With `by_kind`, a notice that differs from an earlier one only in its values is not given either."""
        subject = notice.kind if by_kind else notice
        if subject not in self._said:
            self._said.add(subject)
            warn(notice)

    def __deepcopy__(self, memo: Any) -> "State":
        return self


def is_tuning_thread() -> bool:
    return threading.current_thread().name == THREAD_NAME
