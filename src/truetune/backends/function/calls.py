"""One config of a Python function, called on the runner's arrays."""

import errno
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from traceback import extract_tb
from typing import Any

from truetune.backends.function.backward import Backward, as_tensors, backwards_to, wrong
from truetune.backends.function.given import Given
from truetune.backends.function.implementations import PARAMETER, Implementations
from truetune.cases import libraries, sides
from truetune.cases.returned import TooManyReturned, named_returns
from truetune.cases.settings import Settings
from truetune.core.arguments import GRADIENT, Case, Layout
from truetune.core.backend import Runnable
from truetune.core.calls import names_taken, parameters_of
from truetune.core.config import Config
from truetune.core.errors import InputError, kind_of
from truetune.core.faults import stop_if_raised
from truetune.core.memory import Memory, Region
from truetune.core.notices import Kind, Notice
from truetune.core.text import printable
from truetune.core.trial import CandidateError, Cause, Failure, Status
from truetune.core.users_code import is_users
from truetune.devices.call_timer import CallTimer, GpuCallTimer, HostCall
from truetune.devices.host.memory import bytes_of
from truetune.measure.runner import Launcher
from truetune.verify.chunks import copy_of
from truetune.workers.alarm import alarm

_UNTIMED_S = 30.0  # the least limit for set-up, and for reading the outputs
_MANY_FILES = 1000  # just under the usual limit of 1,024 open files
_FEW_ELEMENTS = 2**20  # a returned array of this size is cheap to copy, even if its shape is wrong


class FunctionLauncher(Launcher):
    """Makes the calls on one case, and holds what they share: above all, what was learnt from the baseline."""

    def __init__(
        self,
        implementations: Implementations,
        settings: Settings,
        case: Case,
        memory: Memory,
        timer: CallTimer,
        times_backward: bool = False,
    ) -> None:
        self.times_backward = times_backward
        self.backward: Backward | None = None  # the baseline's. While that is None, each call finds its own
        self.implementations, self.settings, self.memory, self.timer = implementations, settings, memory, timer
        self.case = case.without_data()
        self.outputs: dict[str, libraries.Returned] = {}  # what the baseline returns; the regions are of no use
        self.baseline: Config | None = None
        self.following: Config | None = None  # the config whose outputs are being learnt, if any
        self.waiting: set[Config] = set()  # the configs that wait for the device
        self.latest: FunctionCall | None = None  # the only call that holds on to its arguments and outputs
        self.poison: Callable[[], int] = lambda: 0xFF  # gives the byte that new memory holds in a checked call
        self.limit_s = 0.0  # of the present request's calls

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> "FunctionCall":
        return FunctionCall(self, runnable.config, arrays)

    def untimed(self) -> AbstractContextManager[None]:
        return alarm(max(self.limit_s, _UNTIMED_S))

    @contextmanager
    def errors(self) -> Iterator[None]:
        if not isinstance(self.timer, GpuCallTimer):
            yield
            return
        from truetune.devices.cuda.driver import as_candidate_failure

        with as_candidate_failure():
            yield


class FunctionCall(HostCall):
    def __init__(self, launcher: FunctionLauncher, config: Config, arrays: Mapping[str, Region]) -> None:
        self._launcher, self._config, self._arrays = launcher, config, arrays
        self._gpu = launcher.timer.gpu
        self._label = launcher.implementations.label(config)
        self._inputs = {each.name for each in launcher.case.arguments}
        self._taken: dict[str, Any] = {}  # all its arguments, of which some go in order and the others by name
        self.given = Given()
        self._in_order: list[Any] = []
        self._by_name: dict[str, Any] = {}
        self._returned: dict[str, Any] = {}
        self._cotangents: list[Any] = []  # made ahead for a backward that is timed
        self._gradients: dict[str, Any] | None = None  # None until the latest call's backward has run
        self.includes_backward = launcher.times_backward  # otherwise the backward runs untimed, in `collect`
        self.backward = Backward()  # as found by `run_whole`

    @property
    def waits(self) -> bool:
        return not self._launcher.waiting.isdisjoint((self._config, self._launcher.baseline))

    def note_waiting(self) -> Notice:
        launcher = self._launcher
        if not self.waits:
            launcher.waiting.add(self._config)
        if launcher.baseline in launcher.waiting:
            return Notice(Kind.BASELINE_WAITS)
        return Notice(Kind.CONFIG_WAITS, config=self._label)

    def prepare(self, given: Given | None = None) -> None:
        """Make the arguments for the next call. With `given`, it gets those objects and not new ones."""
        launcher, implementations = self._launcher, self._launcher.implementations
        if launcher.latest:
            launcher.latest.release()
        launcher.latest = self
        hidden = PARAMETER if implementations.is_choice else None
        with launcher.untimed(), self._user_errors():
            launcher.timer.finish()  # a library may read its arguments on a stream of its own
            # This comes first, or JAX could take float64 arguments as float32.
            self._function = implementations.entered(self._config, launcher.settings)
            parameters = {name: value for name, value in self._config.items() if name != hidden}
            self.given = given or Given.on(self._arrays, launcher.case, self._gpu)
            values = {**launcher.case.workload.values, **parameters, **self.given.arguments}
            if implementations.setup and implementations.needs_setup(self._function, values):
                values |= self._set_up(implementations.setup, values)
            self._taken = {name: values[name] for name in names_taken(self._function, values, self._label)}
            in_order = [each.name for each in parameters_of(self._function) if each.kind is each.POSITIONAL_ONLY]
            self._by_name = dict(self._taken)
            self._in_order = [self._by_name.pop(name) for name in in_order if name in self._taken]
            if self.includes_backward and launcher.backward:
                self._cotangents = launcher.backward.cotangents()
            # `empty` could hand back the memory of an earlier call's right answer. The blocks are all held at once, so
            # that they are different ones, and freed on return.
            _ = [libraries.poisoned_blocks(each, launcher.poison()) for each in launcher.outputs.values()]
            launcher.timer.finish()

    def checked(self) -> AbstractContextManager[None]:
        outputs = self._launcher.outputs.values()
        is_on_heap = any(not each.on_gpu and each.library != "jax" and each.layout.shape for each in outputs)
        return libraries.poisoned_heap(self._launcher.poison()) if is_on_heap else nullcontext()

    def repeat(self) -> None:
        if self._launcher.latest is not self:
            self.prepare()
        else:
            self._launcher.implementations.resume(self._config)
        self()

    def __call__(self) -> None:
        self._forward()
        if self.includes_backward:
            self._run_backward()

    def run_whole(self) -> None:
        """Run the forward and the backward. While the baseline's backward is unknown, find this function's own."""
        if self._launcher.backward is not None:
            self._forward()
            self._run_backward()
            return
        with backwards_to(self.given.arrays) as own:
            self._forward()
        with self._user_errors("in its backward, "):
            found = Backward.learnt(self._function, self._returned, self.given.arrays, is_inside=bool(own))
        self.backward, self._gradients = found

    def _run_backward(self) -> None:
        backward = self._launcher.backward
        if backward and self._gradients is None:
            self._launcher.implementations.resume(self._config)
            with self._user_errors("in its backward, "):
                cotangents, self._cotangents = self._cotangents or backward.cotangents(), []
                call = self._config, self._function, self._returned, self.given.arrays
                self._gradients = backward.gradients(*call, cotangents)

    def _forward(self) -> None:
        self._gradients = None
        try:
            self._returned = named_returns(self._function(*self._in_order, **self._by_name), self._inputs)
            if "jax" in sys.modules:
                awaited = [libraries.wait_until_queued(each, self._gpu) for each in self._returned.values()]
                self.is_all_jax = bool(awaited) and all(awaited)
        except BaseException:
            with self._user_errors():  # entered only now, since this method is timed
                raise

    def release(self) -> None:
        self._taken, self._in_order, self._by_name, self._returned = {}, [], {}, {}
        self.given, self._cotangents, self._gradients = Given(), [], None

    def own_returns(self) -> dict[str, Any]:
        """Return the values of the latest call, apart from the marked outputs that it handed back."""
        marked = [self.given.arrays.get(each.name) for each in self._launcher.case.arrays if each.role.is_output]
        return {name: value for name, value in self._returned.items() if not any(value is each for each in marked)}

    def values(self) -> dict[str, Any]:
        """Return `own_returns` with the gradients."""
        return self.own_returns() | as_tensors(self._gradients or {})

    def returned(self) -> dict[str, libraries.Returned]:
        """Return `values` as arrays, with the arrays that the call has put into its arguments."""
        with self._user_errors():
            found = {name: self._take(value, name) for name, value in self.values().items()}
            left, wanted = self._left_in_arguments(), self._launcher.outputs
        is_baseline = self._config == self._launcher.following
        return found | {name: each for name, each in left.items() if is_baseline or name in wanted}

    def _take(self, value: Any, name: str) -> libraries.Returned:
        """Return a value as an array, unless it is far too large. `collect` reports a smaller wrong shape."""
        launcher = self._launcher
        outputs = [each.layout for each in launcher.outputs.values()] + [each.layout for each in launcher.case.returned]
        sets_the_shapes = self._config == launcher.following or not outputs
        if sets_the_shapes or name.startswith(GRADIENT):  # a gradient has the shape of its input
            return libraries.take(value, name)
        layouts = *outputs, *(each.layout for each in launcher.case.arrays)
        return libraries.take(value, name, max(_FEW_ELEMENTS, *(math.prod(each.shape) for each in layouts)))

    def collect(self) -> dict[str, Region]:
        with self._launcher.untimed():
            self._run_backward()
            sides.leave()
            wanted, found = self._launcher.outputs, self.returned()
            if wanted and found.keys() != wanted.keys():
                raise wrong(f"it returns {', '.join(found) or 'nothing'}, where {', '.join(wanted)} is expected.")
            regions = {name: self._on_device(name, found[name], model) for name, model in wanted.items()}
            self._launcher.timer.finish()
        self._returned, self._gradients = {}, None
        return regions

    def _on_device(self, name: str, found: libraries.Returned, model: libraries.Returned) -> Region:
        if shown(found.layout) != shown(model.layout):
            detail = f"it returns {name} as {shown(found.layout)}, where {shown(model.layout)} is expected."
            cause = Cause.TYPE if found.layout.shape == model.layout.shape else Cause.SHAPE
            raise CandidateError(Failure(Status.WRONG, detail, cause=cause))
        if found.on_gpu and self._gpu is None:
            raise InputError(f"{self._label} returns {name} on a GPU, but no argument is on one. Move them there.")
        if found.on_gpu or self._gpu is None:
            return found.region
        return copy_of(self._launcher.memory, bytes_of(found.region))

    def _left_in_arguments(self) -> dict[str, libraries.Returned]:
        """Return the arrays that the call has put into its containers.

        An array that replaces one of the same layout is copied over it instead, and so counts as an update in place.
        """
        launcher, memory = self._launcher, self._launcher.memory
        left = {path: self._take(array, path) for path, array in self.given.put_in().items()}
        left = {path: each for path, each in left.items() if each.on_gpu == (self._gpu is not None)}
        if not left:
            return {}
        launcher.timer.finish()
        staged = {  # since two arrays may have swapped places
            array.name: copy_of(memory, left[array.name].region)
            for array in launcher.case.arrays
            if array.name in left and left[array.name].layout == array.layout
        }
        for name, region in staged.items():
            memory.copy(self._arrays[name], region)
        launcher.timer.finish()
        return {f"{path} (afterwards)": each for path, each in left.items() if path not in staged}

    @staticmethod
    def _set_up(setup: Callable[..., Any], values: Mapping[str, Any]) -> Mapping[str, Any]:
        made = setup(**{name: values[name] for name in names_taken(setup, values, "setup")})
        if not isinstance(made, Mapping):
            raise InputError(f"setup must return a dictionary of further arguments by name, not {kind_of(made)}.")
        return made

    @contextmanager
    def _user_errors(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except TooManyReturned as error:
            raise wrong(str(error)) from None
        except (CandidateError, InputError):
            raise
        except BaseException as error:
            self._launcher.timer.finish()  # raises if the device has faulted
            if _has_leaked_files(error):
                detail = "it opens more files than a process may have, and does not close them."
                raise CandidateError(Failure(Status.LAUNCH_FAILED, detail), fatal=True) from None
            stop_if_raised(error, f"in {self._label}")
            failure = _failure(error)
            raise CandidateError(replace(failure, detail=where + failure.detail)) from None


def _has_leaked_files(error: BaseException) -> bool:
    """Return whether a function has used up an ordinary limit on open files. A low limit is the machine's fault."""
    if not isinstance(error, OSError) or error.errno != errno.EMFILE:
        return False
    with suppress(OSError):
        return bool(os.fstat(_MANY_FILES))  # descriptors are given out from the lowest up
    return False


def shown(layout: Layout) -> str:
    return f"{layout.dtype}{list(layout.shape)}"


def _failure(error: BaseException) -> Failure:
    package = type(error).__module__.partition(".")[0]
    status = Status.BUILD_FAILED if "Compil" in type(error).__name__ else Status.LAUNCH_FAILED
    if package == "triton":
        from truetune.toolchain.triton.failures import failure_of

        return failure_of(error, status)
    frames = [each for each in extract_tb(error.__traceback__) if is_users(each.filename)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    said = " ".join(printable(str(error)[:4000]).split())[:400]
    detail = f"it raised {type(error).__name__}: {said}{place}"
    return Failure(status, detail, may_be_outside="MemoryError" in type(error).__name__)
