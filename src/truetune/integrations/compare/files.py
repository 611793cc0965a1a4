"""Functions that are named by their files, and loaded only where they run."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
from truetune.core.imports import on_import_path
from truetune.integrations.compare.extensions import own_extensions
from truetune.keys.digest import digest
from truetune.workers.users_file import UsersFile


@dataclass(frozen=True)
class File:
    """A file of a comparison.

    What its top level changes, such as other modules or the environment, is kept in `side`, and is in place only while
    that side runs. A file with no `side` changes things for all sides.
    """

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


class Files:
    """The files of a comparison's old side. Each can import the modules beside it, and else those beside the first.

    The first defines the arguments, and runs before any other in every process. With `first_is_callers`, it belongs to
    no side, so what it changes holds for all.
    """

    def __init__(self, paths: Sequence[Path], exported: Collection[str], first_is_callers: bool) -> None:
        self._exported, self._first, self._shared = exported, paths[0], Folders.of(paths[0])
        self._files: dict[Path, File] = {}
        with ExitStack() as stack:
            for folder in self._shared.paths:
                stack.enter_context(on_import_path(folder))
            for path in dict.fromkeys(paths):
                file = self._files[path] = self._read(path, has_side=path != paths[0] or not first_is_callers)
                stack.callback(file.source.close)
            self.close = stack.pop_all().close

    def __getitem__(self, path: Path) -> File:
        return self._files[path]

    @contextmanager
    def candidate(self, path: Path) -> Iterator[File]:
        """Give a candidate's file as it is now, unless it is one of the old side's."""
        if path in self._files:
            yield self._files[path]
            return
        with own_extensions() as variables:
            file = self._read(path, has_side=True, variables=variables)
            with closing(file.source):
                yield file

    def _read(self, path: Path, has_side: bool, variables: Mapping[str, str] = {}) -> File:
        folders, first, side = Folders.of(path), self._files.get(self._first), None
        if has_side:
            side = sides.Side(folders, folders.paths[0] != self._shared.paths[0], variables)
            side.files.add(str(path))
        name, package = _module_name(path, folders), ".".join(package_of(path))
        after = first.source if first else None
        try:
            return File(UsersFile(path, name, self._exported, after, partial(sides.entered, side), package), side)
        except OSError as error:
            stop_if_raised(error)
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _module_name(path: Path, folders: Folders) -> str:
    """Return the name by which other files would import this file, so that they share its values; or a unique one."""
    imported = sys.modules.get(path.stem)
    is_free = path.stem in folders.names and (not imported or getattr(imported, "__file__", None) == str(path))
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
