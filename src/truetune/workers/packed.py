"""Sending a user's functions to a worker."""

import pickle
from collections.abc import Iterable
from functools import cached_property, partial
from typing import IO, Any

from truetune.core.errors import InputError
from truetune.workers.code_pickling import CodePickler, dumps_with_code
from truetune.workers.pickling import is_by_value, reference_to
from truetune.workers.users_file import UsersFile, open_file


class Packed:
    """A value that a worker loads only when it needs it, since loading may import a framework or run a file.

    Functions and classes of a `UsersFile` are sent as references, and the worker takes them from its own run of that
    file. The rest is copied, with the code of the modules that define `functions`. For another machine, all is copied.
    """

    def __init__(self, value: Any, functions: Iterable[Any]) -> None:
        self._source: tuple[Any, list[Any]] | None = value, list(functions)
        self._files: set[UsersFile] = set()  # kept outside `_data`, so that a message holds each file only once
        self.packages: set[str] = set()  # those that define its objects' types, and that loading it will import
        self._data = _pickled(*self._source, self._files, self.packages)

    def __getstate__(self) -> dict[str, Any]:
        if self._source and is_by_value():
            files: set[UsersFile] = set()  # the value may hold files directly, as a comparison's sides do
            return {"_source": None, "_files": files, "_data": _pickled(*self._source, files, set())}
        return {"_source": None, "_files": self._files, "_data": self._data}

    @cached_property
    def value(self) -> Any:
        try:
            return pickle.loads(self._data)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the function cannot be loaded in a worker: {type(error).__name__}: {error}") from None


def _pickled(value: Any, functions: list[Any], files: set[UsersFile], packages: set[str]) -> bytes:
    try:
        return dumps_with_code(value, functions, partial(_Pickler, files, packages))
    except pickle.PicklingError as error:
        raise InputError(
            f"the function cannot be sent to a worker: {error}. "
            "Make that object inside the function, or in a module that the function imports."
        ) from None


class _Pickler(CodePickler):
    """Pickles files and their members as references. It adds the files and the packages that it meets to two sets."""

    def __init__(self, files: set[UsersFile], packages: set[str], stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._files, self._packages = files, packages

    def reducer_override(self, value: Any) -> Any:
        self._packages.add(str(type(value).__module__).partition(".")[0])
        if isinstance(value, UsersFile):
            self._files.add(value)
            return open_file, (value.key,)
        return reference_to(value) or super().reducer_override(value)
