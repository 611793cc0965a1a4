"""Checking and timing a call's configs in the caller's process, on copies of its tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from truetune.backends.triton.access import FOREIGN, Access
from truetune.backends.triton.compiling import as_candidate_failure
from truetune.backends.triton.request import HookedLaunch, Request
from truetune.backends.triton.specs import specs_for
from truetune.core.backend import Disagreement, Extra, Passed, Runnable
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Memory, Region
from truetune.core.patching import replaced
from truetune.core.timer import Timer
from truetune.core.trial import Failure, Status
from truetune.measure.runner import DeviceRunner, Launcher, Op, RefittedRunner
from truetune.verify.buffer import Spec
from truetune.verify.checker import Checker
from truetune.verify.tolerance import named_outputs


class Untunable(Exception):
    """The call cannot be tuned without touching the user's memory."""


class _CallLauncher(Launcher):
    """Runs the user's `post_hook` only at `settle`, since it may undo outputs that have yet to be judged."""

    may_fault = False

    def __init__(self, request: Request, access: Access) -> None:
        self._request = request
        self.stays_in_bounds = not (access.quantizes or access.iterates or FOREIGN in access.reads)
        self.is_timing = False  # then nothing is judged, and the hook runs at once
        self._unsettled: HookedLaunch | None = None
        self._latest: tuple[Any, tuple[Any, Any]] = (
            None,
            ((), {}),
        )  # some arrays' addresses, and the call's arguments on them

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure(self._request.device)

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        request, addresses = self._request, [each.address for each in arrays.values()]
        if self._latest[0] != addresses:
            self._latest = addresses, request.call.on(arrays)
        launch = HookedLaunch(request.kernel, request.configs(runnable.config), *self._latest[1], request.pre_hook)
        return functools.partial(self._with_post_hook, launch) if request.post_hook else launch

    def _with_post_hook(self, launch: HookedLaunch) -> None:
        assert self._request.post_hook
        try:
            launch()
        except Exception as error:
            self._request.post_hook(launch.named, exception=error)
            raise
        self._unsettled = launch
        if self.is_timing:
            self.settle()

    def settle(self) -> None:
        launch, self._unsettled = self._unsettled, None
        if launch and self._request.post_hook:
            self._request.post_hook(launch.named, exception=None)


class LiveRunner(RefittedRunner):
    """Keeps a `DeviceRunner` whose arrays have the roles that `access` gives. Each new build may add to those."""

    def __init__(
        self,
        request: Request,
        memory: Memory,
        timer: Timer,
        access: Callable[[], Access],
        samples: dict[Config, list[float]],
    ) -> None:
        self._request, self._memory, self._timer, self._access, self._samples = request, memory, timer, access, samples
        self.tick = timer.tick
        self.vet: Callable[[Runnable, float], Failure | None] = lambda runnable, limit_s: None
        self._forced = Access()  # what hooks and the reference write, which the IR does not show
        self._fitted: Access | None = None
        self._adopted: Runnable | None = None
        self._use([], Access())

    def close(self) -> None:
        """Let go of all memory at once, whoever still refers to the runner."""
        vars(self).clear()

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if failure := self.vet(runnable, limit_s):
            return failure
        self._fit(limit_s)
        referenced = self._request.checks.reference is not None
        outcome = self._runner.check(runnable, limit_s, adopt and not referenced)
        if isinstance(outcome, Passed):
            self._adopted = runnable if adopt else self._adopted
            return outcome
        everything = frozenset(range(len(self._request.call.pointers))) - self._uncopied()
        if outcome.status is Status.MODIFIED_INPUT and self._has_hooks() and self._forced.writes != everything:
            self._forced = Access(everything, everything)
            return self.check(runnable, limit_s, adopt)
        if referenced and outcome.covers_more:
            return Failure(Status.WRONG, "it writes elements that the reference leaves as they were.")
        return outcome

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        self._fit(limit_s)
        with replaced(self._launcher, "is_timing", True):
            times = self._runner.time(order, limit_s)
        for runnable, seconds in zip(order, times, strict=True):
            self._samples[runnable.config].append(seconds)
        return times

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

    def _use(self, specs: Sequence[Spec], access: Access) -> None:
        self._launcher = _CallLauncher(self._request, access)
        checker = Checker(self._memory, specs)
        checker.settle = self._launcher.settle
        self._runner = DeviceRunner(self._memory, self._timer, self._launcher, checker)

    def _has_hooks(self) -> bool:
        return bool(self._request.hooked or self._request.pre_hook or self._request.post_hook)

    def _uncopied(self) -> set[int]:
        """Return the pointers to memory that has no copy: another device's, or a foreign object's."""
        pointers, copied = self._request.call.pointers, {i for span in self._request.call.spans for i in span.members}
        return {
            FOREIGN,
            *(i for i, (_, each) in enumerate(pointers) if i not in copied and getattr(each, "numel", lambda: 1)()),
        }

    def _fit(self, limit_s: float) -> None:
        """Give every tensor the role that the configs built so far call for."""
        access = self._access() | self._forced
        if access == self._fitted:
            return
        for index in access.writes & self._uncopied():
            what = "pointers that it loads" if index == FOREIGN else self._request.call.pointers[index][0]
            raise Untunable(f"it writes through {what}, so trials would change live memory")
        self._use([], access)  # frees the old copies first
        expected = self._expected() if self._request.checks.reference else {}
        access |= self._forced
        self._use(specs_for(self._request, access, self._memory), access)
        self._fitted = access
        if expected:
            self._runner.checker.check(lambda limit_s: self._write(expected), limit_s, adopt=True)
        elif self._adopted:
            self._runner.check(self._adopted, limit_s, adopt=True)

    def _expected(self) -> dict[str, Any]:
        """Call the reference on copies, and see that each tensor it gives is treated as an output."""
        request, live = self._request, self._request.call
        assert request.checks.reference is not None
        args, kwargs = live.on(live.copies(self._memory))
        named = dict(zip(live.names, args, strict=False)) | kwargs
        for name in request.zeroed:
            named[name].zero_()
        names = [name for name, _ in live.pointers]
        outputs = [names[i] for i in sorted(self._access().writes) if names[i] not in request.checks.scratch]
        returned = call(request.checks.reference, named, "reference")
        expected = dict(named_outputs(returned, names if isinstance(returned, dict) else outputs))
        for name in set(outputs) - expected.keys():
            raise InputError(
                f"the kernel writes {name}, but reference does not return it. Return it, or list it in scratch=."
            )
        self._forced |= Access(writes=frozenset(i for i, name in enumerate(names) if name in expected))
        return expected

    def _write(self, expected: dict[str, Any]) -> float:
        args, kwargs = self._request.call.on({name: each.data for name, each in self._runner.checker.buffers.items()})
        named = dict(zip(self._request.call.names, args, strict=False)) | kwargs
        for name, values in expected.items():
            target = named[name] if isinstance(named[name], torch.Tensor) else named[name].base
            values = torch.as_tensor(values)
            if values.numel() != target.numel():
                raise InputError(
                    f"reference returns {name} with shape {tuple(values.shape)}, but it has {tuple(target.shape)}."
                )
            target.copy_(values.reshape(target.shape))
        return 0.0
