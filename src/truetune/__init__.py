"""Find the fastest correct setting of a kernel's parameters, and prove it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name loads on first use, so that a worker or a `--help` pays only for what it needs.
_HOMES = {
    "CKernel": "backends.c.kernel",
    "Command": "backends.command",
    "Constant": "model.arguments",
    "CudaKernel": "backends.cuda.kernel",
    "InOut": "model.arguments",
    "InputError": "model.errors",
    "Job": "model.job",
    "Out": "model.arguments",
    "Progress": "model.result",
    "Result": "model.result",
    "Scratch": "model.arguments",
    "SearchContext": "model.search",
    "Space": "model.space",
    "Strategy": "model.search",
    "Trial": "model.trial",
    "TritonKernel": "backends.triton.kernel",
    "TuningError": "integrations.triton",
    "TuningWarning": "integrations.triton",
    "audit": "integrations.audit",
    "autotune": "integrations.triton",
    "patch_inductor": "integrations.inductor",
    "patch_triton": "integrations.triton",
    "regret": "stats.samples",
    "tune": "tuner.api",
}

if TYPE_CHECKING:
    from truetune import resources as resources
    from truetune.backends.c.kernel import CKernel as CKernel
    from truetune.backends.command import Command as Command
    from truetune.backends.cuda.kernel import CudaKernel as CudaKernel
    from truetune.backends.triton.kernel import TritonKernel as TritonKernel
    from truetune.integrations.audit import audit as audit
    from truetune.integrations.inductor import patch_inductor as patch_inductor
    from truetune.integrations.triton import TuningError as TuningError
    from truetune.integrations.triton import TuningWarning as TuningWarning
    from truetune.integrations.triton import autotune as autotune
    from truetune.integrations.triton import patch_triton as patch_triton
    from truetune.model.arguments import Constant as Constant
    from truetune.model.arguments import InOut as InOut
    from truetune.model.arguments import Out as Out
    from truetune.model.arguments import Scratch as Scratch
    from truetune.model.errors import InputError as InputError
    from truetune.model.job import Job as Job
    from truetune.model.result import Progress as Progress
    from truetune.model.result import Result as Result
    from truetune.model.search import SearchContext as SearchContext
    from truetune.model.search import Strategy as Strategy
    from truetune.model.space import Space as Space
    from truetune.model.trial import Trial as Trial
    from truetune.stats.samples import regret as regret
    from truetune.tuner.api import tune as tune


def __getattr__(name: str) -> Any:
    if name == "resources":
        return import_module(f"{__name__}.resources")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, "resources", "__version__"])
