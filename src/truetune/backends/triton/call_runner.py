"""What the runners of a live call share: timing, by our race or by the user's `do_bench`."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from truetune.backends.triton.launcher import LiveLauncher
from truetune.backends.triton.request import Request
from truetune.backends.triton.users_timer import UsersTimer
from truetune.capture.access import Access
from truetune.capture.blanks import Blanks
from truetune.core.arguments import Case
from truetune.core.backend import NO_CODE, Passed, Runnable
from truetune.core.config import Config
from truetune.core.memory import Memory
from truetune.core.op import Step
from truetune.core.patching import replaced
from truetune.core.timer import Timer
from truetune.core.trial import CandidateError, Failure
from truetune.core.workload import Workload
from truetune.measure.runner import DeviceRunner, RefittedRunner
from truetune.verify.checker import Checker
from truetune.verify.spec import specs_of

NO_CASE = Case(Workload())


@dataclass
class Findings:
    """What a tuning learns that is no part of its `Result`. It outlasts a runner, which the engine may open again."""

    access: Access = field(default_factory=Access)  # of all configs built so far
    built: list[Config] = field(default_factory=list)  # in the order of the space
    samples: dict[Config, list[float]] = field(default_factory=lambda: defaultdict(list))
    blanks: Blanks | None = None  # known once some output has been judged
    answers: dict[Config, float | Failure] = field(default_factory=dict)  # of the user's `do_bench`
    will_time: bool = False  # false while a stored pick is only checked again


class CallRunner(RefittedRunner):
    """Checks and times the configs of a live call.

    A user's `do_bench` may hold a collective, so it is called as Triton calls it: once for each config, in their order.
    That includes configs that fail their check, since another rank's inputs may not show the fault.
    """

    def __init__(self, request: Request, memory: Memory, timer: Timer, findings: Findings) -> None:
        self._request, self._memory, self._timer, self._findings = request, memory, timer, findings
        self._filled: set[str] = set()  # the spans that a grid function or a hook has written
        self._use(NO_CASE)

    @abstractmethod
    def _fit(self, limit_s: float) -> None:
        """Make ready to launch any config that has been built."""

    @abstractmethod
    def _judge(self, runnable: Runnable, limit_s: float, adopt: bool) -> Passed | Failure: ...

    def _try_apart(self, config: Config, limit_s: float) -> Failure | None:
        """Try a config outside the caller's process, where the user has asked for that."""
        return None

    def close(self) -> None:
        """Let go of all memory at once, whoever still refers to the runner."""
        vars(self).clear()

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        self._fit(limit_s)
        outcome = self._try_apart(runnable.config, limit_s) or self._judge(runnable, limit_s, adopt)
        self._ask(runnable, limit_s)
        return outcome

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        findings = self._findings
        findings.will_time = True
        self._fit(limit_s)
        if isinstance(self._timer, UsersTimer) and not self._timer.only_wraps:
            times = [self._answer(runnable, limit_s) for runnable in order]
        else:
            times = self._time(order, limit_s)
        for runnable, seconds in zip(order, times, strict=True):
            findings.samples[runnable.config].append(seconds)
        return times

    def _ask(self, last: Runnable, limit_s: float) -> None:
        """Have the user's `do_bench` time each config up to `last`, unless it has done so."""
        findings, timer = self._findings, self._timer
        if not (isinstance(timer, UsersTimer) and findings.will_time):
            return
        for config in findings.built[: findings.built.index(last.config) + 1]:
            if config not in findings.answers and not timer.only_wraps:
                self._fit(limit_s)
                runnable = Runnable(config, NO_CODE)
                try:
                    findings.answers[config] = self._try_apart(config, limit_s) or self._time([runnable], limit_s)[0]
                except CandidateError as error:
                    if error.fatal:
                        raise
                    findings.answers[config] = error.failure
                with self._launcher.errors():
                    self._runner.checker.repair()

    def _answer(self, runnable: Runnable, limit_s: float) -> float:
        """Return the time that the user's `do_bench` gave a config, or raise the failure that it met."""
        self._ask(runnable, limit_s)
        if (answer := self._findings.answers.get(runnable.config)) is None:
            return self._time([runnable], limit_s)[0]
        if isinstance(answer, Failure):
            raise CandidateError(answer)
        return answer

    def _time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        with replaced(self._launcher, "is_timing", True):
            return self._runner.time(order, limit_s)

    def _use(self, case: Case, prepare: Step = lambda: None) -> None:
        self._launcher = LiveLauncher(self._request, case, self._filled, prepare)
        self._runner = DeviceRunner(self._memory, self._timer, self._launcher, Checker(self._memory, specs_of(case)))
        self._runner.checker.settle = self._launcher.settle
