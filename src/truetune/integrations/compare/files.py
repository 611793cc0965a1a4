"""Functions and KernelBench models that are named by their files, and loaded only where they run."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.core.errors import InputError, suggest
from truetune.keys.digest import digest


@functools.cache
def load(path: Path) -> ModuleType:
    name = f"{path.stem}_{digest(str(path))[:8]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.append(str(path.parent))
    exec(loader.source_to_code(path.read_bytes(), path), vars(module))  # no cached bytecode, which may be stale
    return module


def member(path: Path, *names: str) -> Any:
    """Return what a file defines under the first of these names that it has."""
    defined = vars(load(path))
    for name in names:
        if name in defined:
            return defined[name]
    raise InputError(f"{path} does not define {names[0]}. {suggest(names[0], [e for e in defined if e[0] != '_'])}")


@dataclass(frozen=True)
class InFile(Deferred):
    """Stands for `file.py:function`."""

    path: Path
    name: str

    def loaded(self) -> Callable[..., Any]:
        function: Callable[..., Any] = member(self.path, self.name)
        return function


@dataclass(frozen=True)
class Model(Deferred):
    """Stands for a KernelBench model. `problem` is the file that says how to make it."""

    path: Path
    names: tuple[str, ...]
    problem: Path

    @functools.cache  # noqa: B019
    def loaded(self) -> Callable[..., Any]:
        import torch

        kind = member(self.path, *self.names)
        torch.manual_seed(0)  # both models draw the same weights
        given = member(self.problem, "get_init_inputs")()
        torch.manual_seed(0)
        model = kind(*map(_on_device, given)).to(_device())

        def forward(**inputs: Any) -> Any:
            with torch.no_grad():
                return model(*(value for name, value in inputs.items() if name.startswith("input")))

        return forward


def model_arguments(problem: Path) -> Callable[..., dict[str, Any]]:
    def arguments(seed: int) -> dict[str, Any]:
        import torch

        torch.manual_seed(seed)
        return {f"input{index}": _on_device(each) for index, each in enumerate(member(problem, "get_inputs")())}

    return arguments


def _device() -> str:
    return "cuda" if sys.modules["torch"].cuda.is_available() else "cpu"


def _on_device(value: Any) -> Any:
    return value.to(_device()) if isinstance(value, sys.modules["torch"].Tensor) else value
