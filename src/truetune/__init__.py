"""Find the fastest correct setting of a kernel's parameters, and prove it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from truetune.core import errors

__version__ = "0.2.0"

# Each name loads on first use, so that a worker or a `--help` pays only for what it needs.
_HOMES = {
    "CKernel": "backends.c.kernel",
    "CapturedKernel": "integrations.programs.kernel",
    "Command": "backends.command",
    "Constant": "core.arguments",
    "CudaKernel": "backends.cuda.kernel",
    "CudaLauncher": "backends.cuda_launcher.kernel",
    "Function": "backends.function.kernel",
    "InOut": "core.arguments",
    "InputError": "core.errors",
    "Job": "cases.job",
    "OpenCLKernel": "backends.opencl.kernel",
    "Out": "core.arguments",
    "Progress": "core.result",
    "Result": "core.result",
    "Scratch": "core.arguments",
    "SearchContext": "search.strategy",
    "Space": "space.space",
    "Strategy": "search.strategy",
    "Trial": "core.trial",
    "TritonKernel": "backends.triton.kernel",
    "TuningError": "integrations.triton",
    "TuningWarning": "integrations.triton",
    "apply": "integrations.programs.applying",
    "audit": "integrations.audit.watch",
    "autotune": "integrations.triton",
    "compare": "integrations.compare.api",
    "patch_inductor": "integrations.inductor",
    "patch_triton": "integrations.triton",
    "regret": "stats.samples",
    "tune": "engine.api",
}

if TYPE_CHECKING:
    from truetune import resources as resources
    from truetune.backends.c.kernel import CKernel as CKernel
    from truetune.backends.command import Command as Command
    from truetune.backends.cuda.kernel import CudaKernel as CudaKernel
    from truetune.backends.cuda_launcher.kernel import CudaLauncher as CudaLauncher
    from truetune.backends.function.kernel import Function as Function
    from truetune.backends.opencl.kernel import OpenCLKernel as OpenCLKernel
    from truetune.backends.triton.kernel import TritonKernel as TritonKernel
    from truetune.cases.job import Job as Job
    from truetune.core.arguments import Constant as Constant
    from truetune.core.arguments import InOut as InOut
    from truetune.core.arguments import Out as Out
    from truetune.core.arguments import Scratch as Scratch
    from truetune.core.errors import InputError as InputError
    from truetune.core.result import Progress as Progress
    from truetune.core.result import Result as Result
    from truetune.core.trial import Trial as Trial
    from truetune.engine.api import tune as tune
    from truetune.integrations.audit.watch import audit as audit
    from truetune.integrations.compare.api import compare as compare
    from truetune.integrations.inductor import patch_inductor as patch_inductor
    from truetune.integrations.programs.applying import apply as apply
    from truetune.integrations.programs.kernel import CapturedKernel as CapturedKernel
    from truetune.integrations.triton import TuningError as TuningError
    from truetune.integrations.triton import TuningWarning as TuningWarning
    from truetune.integrations.triton import autotune as autotune
    from truetune.integrations.triton import patch_triton as patch_triton
    from truetune.search.strategy import SearchContext as SearchContext
    from truetune.search.strategy import Strategy as Strategy
    from truetune.space.space import Space as Space
    from truetune.stats.samples import regret as regret


def __getattr__(name: str) -> Any:
    if name == "resources":
        return import_module(f"{__name__}.resources")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    except errors.InputError as error:  # an extra is not installed
        if sys._getframe(1).f_code.co_name == "_handle_fromlist":  # `from truetune import` hides an AttributeError
            raise
        raise errors.MissingExtraError(str(error)) from None
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, "resources", "__version__"])
