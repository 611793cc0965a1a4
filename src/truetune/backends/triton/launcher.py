"""Launching a config of a Triton kernel on the checker's arrays, for a job's case or a captured one."""

import functools
import pickle
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from truetune.backends.triton.op import HookedLaunch, TritonOp
from truetune.backends.triton.request import Request
from truetune.capture.case import values_of, with_views
from truetune.capture.redirect import Redirection
from truetune.core.arguments import Case
from truetune.core.backend import Overwritten, Runnable
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.core.op import Op, Step
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.torch.timer import synchronize
from truetune.measure.runner import Launcher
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

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        values = {"grid": runnable.launch} | values_of(self._case, arrays)  # a captured case brings its own grid
        launch = self._op.launch(runnable.config, values)
        if runnable.artifact.code:
            internals.add_to_cache(*pickle.loads(runnable.artifact.code))
        if not internals.interpreting():
            launch.run_hooks()
            internals.load(launch.compile())
        return launch


class TensorChanged(Exception):
    """A config wrote to an input that it was given in place, and that cannot be put back."""


class LiveLauncher(TritonLauncher):
    """For the caller's process, where configs are already loaded and the user's functions can reach live tensors.

    `filled` gets the spans that a grid or a hook writes. `prepare` runs before each launch, untimed.
    The user's `post_hook` runs only at `settle`, since it may undo outputs that have yet to be judged.
    """

    may_fault = False

    def __init__(self, request: Request, case: Case, filled: set[str], prepare: Step) -> None:
        super().__init__(request.op, case, request.device)
        self._request, self._filled, self._prepare = request, filled, prepare
        self.is_timing = False  # then nothing is judged, and the hook runs at once
        self._latest = Config()
        self._addresses: list[int] | None = None
        self._values: dict[str, Any] = {}  # the case's, on the arrays at those addresses
        self._unsettled: Step | None = None  # the latest launch's `post_hook`, until `settle` runs it

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            with super().errors():
                yield
        except Overwritten as error:
            raise TensorChanged(f"{self._latest.label}: {error.failure.detail}") from None

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        call, is_on_live = self._request.call, self._request.on_live_tensors
        arrays = with_views(self._case, call.in_place()) if is_on_live else arrays
        addresses = [each.address for each in arrays.values()]
        if addresses != self._addresses:
            self._addresses, self._values = addresses, values_of(self._case, arrays)
        launch = self._op.launch(runnable.config, self._values)
        launch.wrap_functions(Redirection(call, arrays, self._filled, is_on_live).wrap)
        return _Prepared(self._prepare, functools.partial(self._run, runnable.config, launch))

    def _run(self, config: Config, launch: HookedLaunch) -> None:
        self._latest, post_hook = config, self._request.post_hook
        try:
            launch()
        except Exception as error:
            if post_hook:
                post_hook(launch.named, exception=error)
            raise
        if post_hook:
            self._unsettled = functools.partial(post_hook, launch.named, exception=None)
        if self.is_timing:
            self.settle()

    def settle(self) -> None:
        post_hook, self._unsettled = self._unsettled, None
        if post_hook:
            post_hook()


class _Prepared(Op):
    def __init__(self, prepare: Step, launch: Step) -> None:
        self._prepare, self._launch = prepare, launch

    def prepare(self) -> None:
        self._prepare()

    def __call__(self) -> None:
        self._launch()
