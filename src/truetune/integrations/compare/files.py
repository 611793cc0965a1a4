"""Functions and KernelBench models that are named by their files, and loaded only where they run."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.core.errors import InputError, suggest
from truetune.core.faults import stop_if_raised
from truetune.keys.digest import digest
from truetune.workers.users_file import UsersFile


@contextmanager
def opened(paths: Sequence[Path], exported: Collection[str]) -> Iterator[dict[Path, UsersFile]]:
    """Read the files of a comparison. Inside the block, each can import the modules beside it.

    They always run in this order, so that a module which they share is the same in every process.
    """
    with ExitStack() as stack:
        files, last = {}, None
        for path in dict.fromkeys(paths):
            sys.path.append(str(path.parent))
            stack.callback(sys.path.remove, str(path.parent))
            try:
                last = files[path] = stack.enter_context(closing(UsersFile(path, _module_name(path), exported, last)))
            except OSError as error:
                stop_if_raised(error)
                raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        yield files


def _module_name(path: Path) -> str:
    """Return the name that imports a file, if one does. Another file that imports it then shares its values."""
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    if is_free and (spec := find_spec(path.stem)) and spec.origin == str(path):
        return path.stem
    return f"{path.stem}_{digest(str(path))[:8]}"


def member(file: UsersFile, *names: str) -> Any:
    """Return what a file defines under the first of these names that it has."""
    defined = file.variables()
    for name in names:
        if name in defined:
            return defined[name]
    public = [name for name in defined if not name.startswith("_")]
    raise InputError(f"{file.path} does not define {names[0]}. {suggest(names[0], public)}")


@dataclass(frozen=True)
class _FromFile(Deferred):
    file: UsersFile

    @property
    def path(self) -> Path:
        return self.file.path


@dataclass(frozen=True)
class InFile(_FromFile):
    """Stands for `file.py:function`."""

    name: str

    def loaded(self) -> Callable[..., Any]:
        function: Callable[..., Any] = member(self.file, self.name)
        return function


@dataclass(frozen=True)
class Model(_FromFile):
    """Stands for a KernelBench model. `problem` is the file that says how to make it."""

    names: tuple[str, ...]
    problem: UsersFile

    @functools.cache  # noqa: B019
    def loaded(self) -> Callable[..., Any]:
        import torch

        kind = member(self.file, *self.names)
        torch.manual_seed(0)  # both models draw the same weights
        given = member(self.problem, "get_init_inputs")()
        torch.manual_seed(0)
        model = kind(*map(_on_device, given)).to(_device())

        def forward(**inputs: Any) -> Any:
            with torch.no_grad():
                return model(*(value for name, value in inputs.items() if name.startswith("input")))

        return forward


def model_arguments(problem: UsersFile) -> Callable[..., dict[str, Any]]:
    get_inputs = member(problem, "get_inputs")

    def arguments(seed: int) -> dict[str, Any]:
        import torch

        torch.manual_seed(seed)
        return {f"input{index}": _on_device(each) for index, each in enumerate(get_inputs())}

    return arguments


def _device() -> str:
    return "cuda" if sys.modules["torch"].cuda.is_available() else "cpu"


def _on_device(value: Any) -> Any:
    return value.to(_device()) if isinstance(value, sys.modules["torch"].Tensor) else value
