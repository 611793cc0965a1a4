"""Functions that are named by their files, and loaded only where they run."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from truetune.backends.function.implementations import Deferred
from truetune.cases import sides
from truetune.cases.own_modules import Folders, package_of
from truetune.core.errors import InputError, suggest
from truetune.core.faults import stop_if_raised
from truetune.keys.digest import digest
from truetune.workers.users_file import UsersFile


@dataclass(frozen=True)
class File:
    """A file of a comparison. Its top runs with `side` in place, or holds for all if it has none."""

    source: UsersFile
    side: sides.Side | None

    def member(self, name: str) -> Any:
        """Return what the file defines under this name."""
        defined = self.source.variables()
        if name not in defined:
            public = [each for each in defined if not each.startswith("_")]
            raise InputError(f"{self.source.path} does not define {name}. {suggest(name, public)}")
        return defined[name]

    def as_its_own(self, value: Any) -> Any:
        """Return a function that runs with this file's changes in place. Any other value comes back as it is."""
        return sides.within(self.side, value) if self.side and callable(value) else value

    def new_side(self) -> sides.Side:
        self.source.variables()
        side = self.side.branch() if self.side else sides.Side()
        side.files.add(str(self.source.path))
        return side


@contextmanager
def opened(paths: Sequence[Path], exported: Collection[str], first_is_callers: bool) -> Iterator[dict[Path, File]]:
    """Read the files of a comparison. Each can import the modules beside it, and else those beside the first.

    The first defines the arguments, and runs before any other in every process.
    """
    shared = Folders.of(paths[0])
    with ExitStack() as stack:
        for folder in shared.paths:
            sys.path.append(folder)
            stack.callback(sys.path.remove, folder)
        files: dict[Path, File] = {}
        for path in dict.fromkeys(paths):
            folders, first = Folders.of(path), files.get(paths[0])
            side = None
            if first or not first_is_callers:
                side = sides.Side(folders, is_apart=folders.paths[0] != shared.paths[0])
                side.files.add(str(path))
            name, package = _module_name(path, folders), ".".join(package_of(path))
            after = first.source if first else None
            try:
                source = UsersFile(path, name, exported, after, partial(sides.entered, side), package)
            except OSError as error:
                stop_if_raised(error)
                raise InputError(f"{path} cannot be read: {error.strerror}.") from None
            files[path] = File(stack.enter_context(closing(source)), side)
        yield files


def _module_name(path: Path, folders: Folders) -> str:
    """Return the name that imports a file, if one does. Another file that imports it then shares its values."""
    is_free = path.stem in folders.names and path.stem not in sys.modules
    if is_free and path.suffix == ".py" and not package_of(path) and not path.with_suffix("").is_dir():
        return path.stem
    return f"{path.stem}_{digest(str(path))[:8]}"


@dataclass(frozen=True)
class InFile(Deferred):
    """Stands for `file.py:function`."""

    file: File
    name: str

    def new_side(self) -> sides.Side:
        return self.file.new_side()

    def loaded(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.file.member(self.name)
        return function
