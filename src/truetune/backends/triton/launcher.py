"""Launching a config of a Triton kernel on the checker's arrays, for a job's case or a captured one."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from truetune.backends.triton.op import HookedLaunch, TritonOp
from truetune.backends.triton.request import Request
from truetune.capture.access import Access
from truetune.capture.case import values_of
from truetune.capture.redirect import Redirection
from truetune.core.arguments import Case
from truetune.core.backend import Runnable
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.torch.timer import synchronize
from truetune.measure.runner import Launcher, Op
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.failures import failure_of


@contextmanager
def as_candidate_failure(device: Any) -> Iterator[None]:
    """Turn whatever a launch raises into a variant's failure: a crash if the device did not survive it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError from None
    except (CandidateError, InputError, MemoryError):
        raise
    except Exception as error:
        try:
            synchronize(device)
        except RuntimeError:
            cause = str(error).strip().splitlines()[0]
            raise CandidateError(Failure(Status.CRASHED, f"the device stopped it: {cause}."), fatal=True) from None
        raise CandidateError(failure_of(error, Status.LAUNCH_FAILED)) from None


class TritonLauncher(Launcher):
    def __init__(self, op: TritonOp, case: Case, device: Any) -> None:
        self._op, self._case, self._device = op, op.own(case), device

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure(self._device)

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        launch = self._launch(runnable, arrays)
        if runnable.artifact.code:
            internals.add_to_cache(*pickle.loads(runnable.artifact.code))
        if not internals.interpreting():
            launch.run_hooks()
            internals.load(launch.compile())
        return launch

    def _launch(self, runnable: Runnable, arrays: Mapping[str, Region]) -> HookedLaunch:
        """A captured case brings its own grid."""
        return self._op.launch(runnable.config, {"grid": runnable.launch} | values_of(self._case, arrays))


class LiveLauncher(TritonLauncher):
    """For the caller's process, where configs are already loaded and the user's functions can reach live tensors.

    The regions in `fixed` take the place of the checker's. `filled` gets the spans that a grid or a hook writes.
    The user's `post_hook` runs only at `settle`, since it may undo outputs that have yet to be judged.
    """

    may_fault = False

    def __init__(
        self, request: Request, case: Case, access: Access, fixed: Mapping[str, Region], filled: set[str]
    ) -> None:
        super().__init__(request.op, case, request.device)
        self._request, self._fixed, self._filled = request, fixed, filled
        self.stays_in_bounds = not (access.quantizes or access.iterates or access.loaded)
        self.is_timing = False  # then nothing is judged, and the hook runs at once
        self._unsettled: Callable[[], object] | None = None

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        request, arrays = self._request, {**arrays, **self._fixed}
        arrays |= {each.name: arrays[each.within[0]] for each in self._case.arrays if each.within}
        launch = self._launch(runnable, arrays)
        launch.wrap_functions(Redirection(request.call, arrays, self._filled, request.on_live_tensors).wrap)
        return functools.partial(self._with_post_hook, launch, request.post_hook) if request.post_hook else launch

    def _with_post_hook(self, launch: HookedLaunch, post_hook: Callable[..., Any]) -> None:
        try:
            launch()
        except Exception as error:
            post_hook(launch.named, exception=error)
            raise
        self._unsettled = functools.partial(post_hook, launch.named, exception=None)
        if self.is_timing:
            self.settle()

    def settle(self) -> None:
        post_hook, self._unsettled = self._unsettled, None
        if post_hook:
            post_hook()
