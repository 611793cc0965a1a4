"""Checking and timing a call's configs in the caller's process, on copies of its tensors."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from truetune.backends.triton.call_runner import NO_CASE, CallRunner, Findings
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.capture.access import FOREIGN, Access
from truetune.capture.blanks import blanks_of
from truetune.capture.case import Stated, case_of
from truetune.capture.redirect import Redirection
from truetune.capture.tables import through_tables
from truetune.core.arguments import Role
from truetune.core.backend import Disagreement, Extra, Passed, Runnable
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.memory import Memory, Region
from truetune.core.notices import Kind, Notice
from truetune.core.timer import Timer
from truetune.core.trial import Failure, Status
from truetune.verify.arrays import Moved
from truetune.verify.checker import Checker
from truetune.verify.tolerance import named_outputs

if TYPE_CHECKING:
    from truetune.backends.triton.isolation import Isolation


class Uncopied(Exception):
    """Trials on the call's copies would still use the caller's memory. The message completes "as ..."."""

    def __init__(self, message: str, by_address: bool) -> None:
        super().__init__(message)
        self.by_address = by_address


class LiveRunner(CallRunner):
    """Keeps a `DeviceRunner` whose arrays have the roles that the builds so far call for."""

    def __init__(self, request: Request, memory: Memory, timer: Timer, findings: Findings, pace: Pace) -> None:
        super().__init__(request, memory, timer, findings)
        self._pace = pace
        self._isolation: Isolation | None = None
        self._forced = Access()  # what hooks and the reference write, which the IR does not show
        self._fitted: tuple[Access, frozenset[str]] | None = None  # what the arrays were made for
        self._access = Access()  # likewise, with the tables followed
        self._adopted: Runnable | None = None

    def close(self) -> None:
        if self._isolation:
            self._isolation.close()
        super().close()

    def _try_apart(self, config: Config, limit_s: float) -> Failure | None:
        return self._isolation.failure_of(config, limit_s) if self._isolation else None

    def _judge(self, runnable: Runnable, limit_s: float, adopt: bool) -> Passed | Failure:
        request = self._request
        referenced = request.checks.reference is not None
        outcome = self._runner.check(runnable, limit_s, adopt and not referenced)
        if self._fitted and self._fitted[1] != self._filled:  # a grid or a hook has just written another span
            self._fit(limit_s)
            return self._judge(runnable, limit_s, adopt)
        if isinstance(outcome, Passed):
            self._adopted = runnable if adopt else self._adopted
            return outcome
        has_hooks = request.hooked or request.pre_hook or request.post_hook
        hook_may_write = has_hooks and outcome.status is Status.MODIFIED_INPUT
        copied = self._copied() if hook_may_write else frozenset()
        if copied - self._forced.writes:
            self._forced |= Access(copied, copied)  # a hook may have written any of them
            self._fit(limit_s)
            return self._judge(runnable, limit_s, adopt)
        if referenced and outcome.covers_more:
            return Failure(Status.WRONG, "it writes elements that the reference leaves as they were.")
        return outcome

    def _copied(self) -> frozenset[int]:
        """Return the pointers for which trials get copies."""
        buffers, spans = self._runner.checker.buffers, self._request.call.spans
        return frozenset(index for span in spans if not buffers[span.name].is_fixed for index in span.members)

    def check_extra(
        self, extra: Extra, runnable: Runnable, baseline: Runnable, limit_s: float
    ) -> Passed | Failure | Disagreement | None:
        request = self._request
        if extra in (Extra.TIMED, Extra.UNSEEN) and request.do_bench:  # it launches many times on end
            return None
        if extra is Extra.MOVED and request.post_hook:  # the hook would run after its tensors had gone
            return None
        self._fit(limit_s)
        return self._runner.check_extra(extra, runnable, baseline, limit_s)

    def blind_spots(self) -> list[Notice] | None:
        checker, findings = self._runner.checker, self._findings
        if not checker.outputs and any(each.role is Role.SCRATCH for each in checker.buffers.values()):
            return None
        with self._launcher.errors():
            findings.blanks = blanks_of(self._request.call, self._access, checker.outputs, self._memory)
        if findings.blanks.is_void:  # a stored pick keeps the verdict of the call that it was chosen on
            return [Notice(Kind.VOID_CALL, filled="constant")] if findings.will_time else []
        return super().blind_spots()

    def _fit(self, limit_s: float) -> None:
        request = self._request
        if self._fitted == (self._findings.access | self._forced, frozenset(self._filled)):
            return
        self._access = through_tables(self._findings.access, request.call)
        self._require_copies(self._access)
        self._use(NO_CASE)  # frees the old copies first
        expected = self._expected() if request.checks.reference else {}
        access = self._access | self._forced
        stated = Stated(request.zeroed, request.checks.scratch, request.checks.tolerance, request.checks.ranges)
        case = case_of(request.call, access, stated, self._memory, self._filled)
        if request.checks.isolate and not self._isolation:
            from truetune.backends.triton.isolation import Isolation

            self._isolation = Isolation(request, case, self._memory, self._pace)
        self._use(case)
        self._launcher.stays_in_bounds = not (access.quantizes or access.iterates or access.loaded)
        self._fitted = self._findings.access | self._forced, frozenset(self._filled)
        if expected:
            self._adopt(self._runner.checker, expected, limit_s)
            self._runner.write_right_outputs = functools.partial(self._adopt_on_derived, limit_s=limit_s)
        elif self._adopted:
            self._runner.check(self._adopted, limit_s, adopt=True)

    def _adopt(self, checker: Checker, expected: dict[str, Any], limit_s: float) -> Passed | Failure:
        while True:
            with suppress(Moved):  # an array has moved, so check again
                return checker.check(lambda limit_s: self._write(expected), limit_s, adopt=True)

    def _adopt_on_derived(self, derived: Checker, limit_s: float) -> bool:
        inputs = {name: each for name, each in derived.buffers.items() if each.role.is_input and not each.is_fixed}
        try:
            expected = self._expected({name: each.first_values for name, each in inputs.items()})
        except (InputError, MemoryError, torch.OutOfMemoryError) as error:  # these inputs may not suit the reference
            stop_if_raised(error)
            return False
        return isinstance(self._adopt(derived, expected, limit_s), Passed)

    def _require_copies(self, access: Access) -> None:
        """Raise `Uncopied` if a trial would write the caller's memory.

        A trial that runs later, or in another process, may not even read through an address that has no copy.
        """
        live, is_detached = self._request.call, self._pace.in_background or self._request.checks.isolate
        used = access.writes | (access.reads & {FOREIGN} if is_detached else set())
        if FOREIGN in used:
            raise Uncopied("it uses addresses that cannot all be followed to tensors", by_address=True)
        if uncopied := used & live.uncopied():
            raise Uncopied(f"it writes to {live.pointers[min(uncopied)][0]}, which cannot be copied", by_address=False)

    def _expected(self, changed: Mapping[str, Region] = {}) -> dict[str, Any]:
        """Call the reference, and see that each tensor it gives is treated as an output."""
        request, names = self._request, [name for name, _ in self._request.call.pointers]
        outputs = [names[i] for i in sorted(self._access.writes) if names[i] not in request.checks.scratch]
        returned = self._call_reference(changed)
        expected = dict(named_outputs(returned, names if isinstance(returned, dict) else outputs))
        missing = [name for name in outputs if name not in expected]
        if missing and not self._access.hides_code:
            raise InputError(
                f"the kernel writes {missing[0]}, but reference does not return it. Return it, or list it in scratch=."
            )
        returns = frozenset(i for i, name in enumerate(names) if name in expected)
        self._forced = replace(self._forced, writes=self._forced.writes | returns)
        return expected

    def _call_reference(self, changed: Mapping[str, Region]) -> Any:
        """Call the reference on copies that hold the `changed` values. An input stays in place if no copy fits."""
        request, live = self._request, self._request.call
        assert request.checks.reference is not None
        written = self._access.writes | {i for i, (name, _) in enumerate(live.pointers) if name in request.zeroed}
        only_read = {span.name for span in live.spans if written.isdisjoint(span.members)}
        regions = live.copies(self._memory, only_read - changed.keys())
        for name, values in changed.items():
            self._memory.copy(regions[name], values)
        named = live.named(live.on(regions))
        for name in request.zeroed:
            named[name].zero_()
        has_live_tensors = any(regions[span.name] is span.live for span in live.spans)
        try:
            with Redirection(live, regions, set()) if has_live_tensors else nullcontext():
                return call(request.checks.reference, named, "reference")
        except InputError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise MemoryError from None
            raise

    def _write(self, expected: dict[str, Any]) -> float:
        """Stand in for a launch: write the reference's values into the checker's arrays, and take no time."""
        named = self._request.call.named(self._request.call.on(self._runner.checker.arrays()))
        for name, values in expected.items():
            target = named[name] if isinstance(named[name], torch.Tensor) else named[name].base
            values = torch.as_tensor(values).detach()
            if values.numel() != target.numel():
                raise InputError(
                    f"reference returns {name} with shape {tuple(values.shape)}, but it has {tuple(target.shape)}."
                )
            target.copy_(values.reshape(target.shape))
        return 0.0
