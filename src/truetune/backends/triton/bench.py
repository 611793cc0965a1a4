"""Checking and timing a call's configs in the caller's process, on copies of its tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from truetune.backends.triton.access import FOREIGN, Access
from truetune.backends.triton.compiling import as_candidate_failure
from truetune.backends.triton.platform import Timing
from truetune.backends.triton.request import HookedLaunch, Request
from truetune.backends.triton.specs import specs_for
from truetune.core.backend import Passed, Runnable
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Memory
from truetune.core.trial import Failure, Status
from truetune.verify.checker import Checker
from truetune.verify.tolerance import named_outputs


class Untunable(Exception):
    """The call cannot be tuned without touching the user's memory."""


class LiveBench:
    """`access` says what the configs built so far do with each pointer. It can grow, and the checker with it."""

    def __init__(
        self,
        request: Request,
        memory: Memory,
        timer: Timing,
        access: Callable[[], Access],
        samples: dict[Config, list[float]],
    ) -> None:
        self._samples = samples
        self._request, self._memory, self._timer, self._access = request, memory, timer, access
        self.tick, self.warnings = timer.tick, timer.warnings
        self.vet: Callable[[Runnable, float], Failure | None] = lambda variant, limit_s: None
        self._forced = Access()  # what hooks and the reference write, which the IR does not show
        self._fitted: Access | None = None
        self._adopted: Runnable | None = None
        self._unsettled: HookedLaunch | None = None
        self._launches: dict[Config, HookedLaunch] = {}
        self._checker = Checker(memory, [])

    def close(self) -> None:
        """Let go of all memory at once, whoever still refers to the bench."""
        vars(self).clear()

    def check(self, variant: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if failure := self.vet(variant, limit_s):
            return failure
        self._fit(limit_s)
        referenced = self._request.checks.reference is not None
        with as_candidate_failure(self._request.device):
            outcome = self._judge(variant, limit_s, adopt and not referenced)
        if isinstance(outcome, Passed):
            self._adopted = variant if adopt else self._adopted
            return outcome
        everything = frozenset(range(len(self._request.call.pointers))) - self._uncopied()
        if outcome.status is Status.MODIFIED_INPUT and self._has_hooks() and self._forced.writes != everything:
            self._forced = Access(everything, everything)
            return self.check(variant, limit_s, adopt)
        if referenced and outcome.covers_more:
            return Failure(Status.WRONG, "it writes elements that the reference leaves as they were.")
        return outcome

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        self._fit(limit_s)
        with as_candidate_failure(self._request.device):
            for variant in order:
                if variant.config not in self._launches:  # its first launch must not wait behind a gate
                    self._checker.restore()
                    self._run(self._launch(variant), limit_s)
                    self._settle()
            launches: list[Any] = [self._launch(variant) for variant in order]
            if self._request.post_hook:
                launches = [functools.partial(self._with_post_hook, each) for each in launches]
            times = self._timer.time(launches, self._checker.restore, limit_s)
        for variant, seconds in zip(order, times, strict=True):
            self._samples[variant.config].append(seconds)
        return times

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
        self._launches, self._checker = {}, Checker(self._memory, [])  # frees the old copies first
        expected = self._expected() if self._request.checks.reference else {}
        self._checker = Checker(self._memory, specs_for(self._request, access | self._forced, self._memory))
        self._checker.settle = self._settle
        self._fitted = access | self._forced
        if expected:
            self._checker.check(lambda limit_s: self._write(expected), limit_s, adopt=True)
        elif self._adopted:
            with as_candidate_failure(self._request.device):
                self._judge(self._adopted, limit_s, adopt=True)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return self._request.call.on({name: buffer.data for name, buffer in self._checker.buffers.items()})

    def _launch(self, variant: Runnable) -> HookedLaunch:
        if variant.config not in self._launches:
            request = self._request
            config = request.configs(variant.config)
            shared = next(iter(self._launches.values()), None)
            args, kwargs = shared.given if shared else self._arguments()
            self._launches[variant.config] = HookedLaunch(request.kernel, config, args, kwargs, request.pre_hook)
        return self._launches[variant.config]

    def _judge(self, variant: Runnable, limit_s: float, adopt: bool) -> Passed | Failure:
        return self._checker.check(functools.partial(self._run, self._launch(variant)), limit_s, adopt)

    def _run(self, launch: HookedLaunch, limit_s: float) -> float:
        try:
            seconds = self._timer.once(launch, limit_s)
        except Exception as error:
            if self._request.post_hook:
                self._request.post_hook(launch.named, exception=error)
            raise
        self._unsettled = launch
        return seconds

    def _settle(self) -> None:
        """Run the user's `post_hook` only now, since it may undo the outputs that were just judged."""
        launch, self._unsettled = self._unsettled, None
        if launch and self._request.post_hook:
            self._request.post_hook(launch.named, exception=None)

    def _with_post_hook(self, launch: HookedLaunch) -> None:
        launch()
        self._unsettled = launch
        self._settle()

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
        import torch

        args, kwargs = self._arguments()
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
