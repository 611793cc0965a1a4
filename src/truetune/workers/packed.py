"""Sending a user's functions to a worker."""

import inspect
import pickle
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle

from truetune.core.errors import InputError
from truetune.core.users_code import users_file
from truetune.workers.code_pickling import dumps
from truetune.workers.pickling import sent_whole

_registering = threading.Lock()  # cloudpickle's list of modules to send whole is global


class Packed:
    """A value that a worker loads only when it needs it, since loading may import a framework."""

    def __init__(self, value: Any, functions: Iterable[Any]) -> None:
        self._source: tuple[Any, list[Any]] | None = value, list(functions)
        self._data = _with_code(*self._source)

    def __getstate__(self) -> dict[str, Any]:
        """For another machine, the modules beside the job are sent whole, so the value is packed again."""
        again = self._source and cloudpickle.list_registry_pickle_by_value()
        return {"_source": None, "_data": _with_code(*self._source) if again and self._source else self._data}

    @cached_property
    def value(self) -> Any:
        try:
            return pickle.loads(self._data)
        except Exception as error:
            raise InputError(f"the function cannot be loaded in a worker: {type(error).__name__}: {error}") from None


def _with_code(value: Any, functions: Iterable[Any]) -> bytes:
    """Pickle a value with the code of these functions as it is in memory, or else with their modules' names."""
    modules = [inspect.getmodule(getattr(each, "func", each)) for each in functions]
    with _registering, suppress(Exception), sent_whole(each for each in modules if each and users_file(each)):
        return dumps(value)
    try:
        return dumps(value)
    except Exception as error:
        raise InputError(
            f"the function cannot be sent to a worker: {error}. "
            "Make that object inside the function, or in a module that the function imports."
        ) from None
