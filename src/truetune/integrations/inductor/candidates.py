"""Collecting Inductor's candidates as launches that truetune can time.

Inductor's own code prepares each candidate and passes it to its timer. While collecting, the patched timer does not
time that launch, but returns it as a `KeptLaunch`.
"""

import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from truetune.capture.call import LiveCall
from truetune.core.op import Step
from truetune.core.patching import replaced
from truetune.integrations.launches import Launches, on_copies

_thread = threading.local()


class NotCollected(Exception):
    """Inductor timed candidates by a way that our patches do not reach, or changed what they gave it."""


class KeptLaunch(float):
    """Stands where Inductor expects a time, and carries the launch that was to be timed."""

    launch: Step


def is_collecting() -> bool:
    return getattr(_thread, "collecting", False)


def keep(launch: Step) -> KeptLaunch:
    with collecting(False):
        launch()  # an error must reach Inductor, which knows those that cost only the candidate
    kept = KeptLaunch(1.0)
    kept.launch = launch
    _thread.kept = getattr(_thread, "kept", 0) + 1
    return kept


def collecting(on: bool = True) -> AbstractContextManager[Any]:
    return replaced(_thread, "collecting", on)


def _collected(benchmark: Callable[[], Mapping[Any, float]]) -> tuple[dict[Any, Step], Mapping[Any, float]]:
    """Return the launches that Inductor hands over, and its timings.

    Raises:
        NotCollected: a timing is a plain number, which may stem from a `KeptLaunch` or from an unpatched timer.
    """
    with collecting(), replaced(_thread, "kept", 0):
        timings, handed_over = benchmark(), _thread.kept
    launches = {key: each.launch for key, each in timings.items() if isinstance(each, KeptLaunch)}
    numbers = [each for key, each in timings.items() if key not in launches and 0 < each < math.inf]
    if numbers and (handed_over > len(launches) or not launches):
        raise NotCollected
    return launches, timings


def of_kernel(
    tuner: Any, launchers: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Launches, dict[Any, float]]:
    """Return a Triton kernel's launchers on copies of what they change, and Inductor's timings of those it skips."""
    device = torch.device(tuner.device_props.type)
    if device.type != "cpu":
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    names, zeroed = list(tuner.fn.arg_names), set(tuner.reset_to_zero_arg_names or ())
    copies, keywords, renew = on_copies(
        LiveCall(names, args, kwargs, device), device, {*tuner.mutated_arg_names, *zeroed}
    )
    named = dict(zip(names, copies, strict=False), **keywords)

    def restore() -> None:
        renew()
        for name in zeroed & named.keys():
            named[name].zero_()

    plain = object.__new__(type(tuner))  # a copy of the tuner that restores nothing while it is being timed
    vars(plain).update(vars(tuner), mutated_arg_names=[], reset_to_zero_arg_names=[], optimize_mem=False)

    def bench(launcher: Any) -> Any:
        restore()
        return plain.bench(launcher, *copies, **keywords)

    launches, timings = _collected(lambda: {launcher: bench(launcher) for launcher in launchers})
    return Launches(device, launches, restore, lambda launcher: str(launcher.config)), dict(timings)


@contextmanager
def of_template(
    benchmark: Callable[[], Mapping[Any, float]], choices: Sequence[Any], tensors: Any
) -> Iterator[tuple[Launches, Mapping[Any, float]]]:
    """Give the choices for one operation, and Inductor's timings of those that fail. They stay loaded until the end."""
    with ExitStack() as loaded:
        for request in [each.bmreq for each in choices if hasattr(getattr(each, "bmreq", None), "cleanup_run_fn")]:
            loaded.callback(request.cleanup_run_fn)
            loaded.enter_context(replaced(request, "cleanup_run_fn", lambda: None))
        launches, timings = _collected(benchmark)
        output = tensors.get_benchmark_tensors().unpack()[1]
        yield Launches(output.device, launches, label=_label), timings


def _label(choice: Any) -> str:
    return f"{choice.name} {choice.description}".strip()


def operation_name(choices: Sequence[Any], tensors: Any) -> str:
    """Return a name such as "mm(64x256, 256x768)"."""
    shapes = ("x".join(map(str, each.shape)) for each in tensors.get_benchmark_tensors().unpack()[0])
    return f"{re.sub(r'^(triton|cpp)_|_[0-9]+$', '', choices[0].name)}({', '.join(shapes)})"
