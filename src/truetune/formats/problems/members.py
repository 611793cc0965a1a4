"""Reading an object of JSON or YAML whose members are all known."""

import sys
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from truetune.core.errors import InputError, suggest
from truetune.formats.files import brief

_REQUIRED: Any = object()
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a whole number"}
_LONGEST_NAME = 255  # bytes, on Linux


class Members:
    """An object that may have only the `known` members. `place` is what messages call it. Null counts as missing."""

    def __init__(self, value: Any, place: str, known: Collection[str]) -> None:
        if not isinstance(value, dict):
            raise InputError(f"{place} must be an object, not {brief(value)}.")
        if unknown := [str(name) for name in value if name not in known]:
            raise InputError(f"{place} has {unknown[0][:80]}, which is not supported. {suggest(unknown[0], known)}")
        self._values, self._place = value, place

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self._values.get(name)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) is not kind:
            raise self._refusal(name, _KINDS[kind])
        return value

    def choice(self, name: str, choices: Collection[str], default: Any = _REQUIRED) -> Any:
        value = self.get(name, str, default)
        if name in self and value not in choices:
            raise InputError(
                f"{name} in {self._place} is {brief(value)}, which is not supported. {suggest(value, choices)}"
            )
        return value

    def texts(self, name: str, default: Any = _REQUIRED) -> Any:
        values = self.get(name, list, default)
        if name in self and not all(isinstance(each, str) for each in values):
            raise self._refusal(name, "a list of texts")
        return values

    def size(self, name: str) -> int:
        value = self._values.get(name)
        if not is_size(value):
            raise self._refusal(name, "a whole number that is not negative")
        return int(self._values[name])

    def number(self, name: str, default: Any, most: float = sys.float_info.max) -> Any:
        value = self._values.get(name)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise self._refusal(name, "from 0 to 1" if most == 1 else "a finite number that is not negative")
        return float(value)

    def scalar(self, name: str) -> bool | int | float:
        value = self._values.get(name)
        if not isinstance(value, int | float):
            raise self._refusal(name, "a number, true or false")
        return value

    def path_inside(self, name: str) -> str:
        """Return a relative path that cannot lead out of the folder that it starts from."""
        text = self.get(name, str)
        path = PurePosixPath(text)
        is_plain = text.isprintable() and "\\" not in text and all(len(e.encode()) <= _LONGEST_NAME for e in path.parts)
        if not (is_plain and path.parts) or path.is_absolute() or ".." in path.parts:
            raise self._refusal(name, "a file's path inside its folder, such as src/kernel.py")
        return str(path)

    def _refusal(self, name: str, wanted: str) -> InputError:
        if name in self:
            return InputError(f"{name} in {self._place} is {brief(self._values[name])}. It must be {wanted}.")
        return InputError(f"{self._place} has no {name}. It must be {wanted}.")


def is_size(value: Any) -> bool:
    """Return whether a value is whole, and fit to be a tensor's extent.

    >>> is_size(16), is_size(16.0), is_size(-1), is_size(True), is_size("16")
    (True, True, False, False, False)
    """
    return type(value) in (int, float) and 0 <= value < 2**63 and value == int(value)


def require_distinct_files(paths: list[str], place: str) -> None:
    """Refuse paths that cannot all be files of one folder."""
    folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
    seen = set()
    for path in paths:
        if path in seen or path in folders:
            raise InputError(f"{place} name {path} twice. Give each file a path of its own.")
        seen.add(path)
