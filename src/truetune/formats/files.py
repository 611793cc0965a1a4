"""Data files as text and JSON: gzipped or not, with or without a byte-order mark, whole or cut off."""

import gzip
import json
import math
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError
from truetune.core.text import decoded

MAX_BYTES = 512 * 2**20  # after unpacking
# Real results unpack to about ten times their size. A gzip file that unpacks to more than `_FIRST_BYTES` may grow only
# `MAX_GROWTH` times.
MAX_GROWTH, _FIRST_BYTES = 200, 16 * 2**20
# Parsed JSON takes up to 200 bytes for an object, and 60 for any other value. A T4 result has about 8 and 50 of them.
MAX_CONTAINERS, MAX_VALUES = 4_000_000, 30_000_000
_CHUNK = 2**20
_PUNCTUATION = re.compile(r"[\s,:]*")
_TORN_WORD = re.compile(r"[\w.+\-\\]*")  # what is left of a number, a keyword or an escape where a file is cut off


def read_text(path: Path, limit: int | None = None, whole: bool = False) -> str:
    """Return a file's text, or its first `limit` bytes' worth. Unless `whole`, a cut-off file gives what there is."""
    try:
        return decoded(_read_bytes(path, limit, whole), whole=whole)
    except UnicodeDecodeError as error:
        raise InputError(
            f"byte {error.start:,} is not {error.encoding.upper()} text. Save the file in UTF-8."
        ) from None


def _read_bytes(path: Path, limit: int | None, whole: bool) -> bytes:
    data, most = bytearray(), limit or MAX_BYTES + 1
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if limit is None:
                _require_usable_size(size, size)
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while len(data) < most and (chunk := source.read1(min(_CHUNK, most - len(data)))):
                data += chunk
                _require_usable_size(len(data), size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if whole or not isinstance(error, EOFError):
            raise InputError(f"the gzip data is damaged or cut off ({error}). Copy the file again.") from None
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}). Check the path.") from None
    return bytes(data)


def _require_usable_size(unpacked: int, on_disk: int) -> None:
    if unpacked > MAX_BYTES:
        raise InputError(f"it holds more than {MAX_BYTES // 2**20} MiB. Split it.")
    if on_disk and unpacked > max(_FIRST_BYTES, MAX_GROWTH * on_disk):
        raise InputError(
            f"it unpacks to more than {MAX_GROWTH} times its size, which real results do not. "
            "If you trust it, unpack it first."
        )


def holds_json(path: Path) -> bool:
    """Return whether a file starts as a JSON object or list does."""
    try:
        return re.match(r'\s*(\{\s*("|\}|$)|\[\s*[{\]])', read_text(path, 4096)) is not None
    except InputError:
        return False


def read_json(path: Path, growing: tuple[str, ...] = ()) -> tuple[dict[str, Any], bool]:
    """Return the object in a JSON file, and whether the file was cut off.

    A file that ends inside one of the `growing` members gives the entries that are whole.
    """
    text = read_text(path).rstrip(" \t\r\n\0")
    _require_few_values(text)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        is_cut_off = error.msg.startswith("Unterminated") or _TORN_WORD.fullmatch(text, error.pos)
        if is_cut_off and growing:
            salvaged = _salvage(text, growing)
            if any(name in salvaged for name in growing):
                return salvaged, True
        if not text:
            cause = "it is empty"
        elif is_cut_off:
            cause = "it is cut off"
        else:
            cause = f"it is not JSON: {error.msg}"
        raise InputError(f"{cause} (line {error.lineno}, column {error.colno}). Fix it, or copy it again.") from None
    except (RecursionError, ValueError):
        raise InputError("it nests too deeply, or has a number of thousands of digits. Check the file.") from None
    if not isinstance(document, dict):
        raise InputError("its JSON is not an object with named members. Check that it is the right file.")
    return document, False


def _require_few_values(text: str) -> None:
    """Refuse JSON that would take too much memory to parse. Counting its punctuation takes none."""
    if text.count("{") + text.count("[") > MAX_CONTAINERS:
        raise InputError(f"its JSON has more than {MAX_CONTAINERS:,} objects and lists. Split it.")
    if text.count(",") > MAX_VALUES:
        raise InputError(f"its JSON has more than {MAX_VALUES:,} values. Split it.")


def _salvage(text: str, growing: tuple[str, ...]) -> dict[str, Any]:
    """Read a JSON object that was cut off, and return the members that are complete."""
    document: dict[str, Any] = {}
    decoder, position = json.JSONDecoder(), text.find("{") + 1

    def peek() -> str:
        nonlocal position
        position = _PUNCTUATION.match(text, position).end()  # type: ignore[union-attr]
        return text[position]

    def take() -> Any:
        nonlocal position
        peek()
        value, position = decoder.raw_decode(text, position)
        return value

    with suppress(json.JSONDecodeError, IndexError):
        while isinstance(name := take(), str):
            if name not in growing or peek() not in "[{":
                document[name] = take()
                continue
            entries: Any = document.setdefault(name, [] if peek() == "[" else {})
            position += 1
            while peek() not in "]}":
                if isinstance(entries, list):
                    entries.append(take())
                else:
                    key = take()
                    entries[key] = take()
            position += 1
    return document


_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", float: "a number"}
_REQUIRED: Any = object()


def member(parent: Any, name: str, kind: type | tuple[type, ...], place: str, default: Any = _REQUIRED) -> Any:
    """Return a member of a JSON object, refusing one that is missing or of another kind. Null counts as missing."""
    if not isinstance(parent, dict):
        raise InputError(f"{place} must be an object, not {brief(parent)}.")
    value = parent.get(name)
    if value is None and default is not _REQUIRED:
        return default
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if int in kinds and float not in kinds and are_whole([value]):
        return int(value)  # type: ignore[arg-type]
    if not isinstance(value, kinds):
        wanted = " or ".join(_KINDS[each] for each in kinds)
        found = f"{place} has no {name}" if value is None else f"{name} in {place} is {brief(value)}"
        raise InputError(f"{found}. It must be {wanted}.")
    return value


def brief(value: Any) -> str:
    """Return a value as JSON that fits in a message."""
    text = json.dumps(value, default=str, skipkeys=True)  # YAML's keys may be dates
    return text if len(text) <= 60 else f"{text[:57]}..."


def are_whole(values: Iterable[Any]) -> bool:
    """Return whether all are whole numbers. Spreadsheets and data frames save 16 as 16.0, which is a double in C.

    >>> are_whole([16.0, 32]), are_whole([0.5, 1.0]), are_whole([True]), are_whole([1e30])
    (True, False, False, False)
    """
    return all(
        type(each) is int or (type(each) is float and each.is_integer() and abs(each) < 2**53) for each in values
    )


def _is_infinite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def values_of(found: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object as a config's values. A list or an object inside it becomes JSON text."""
    return {
        name: json.dumps(value) if isinstance(value, list | dict) or _is_infinite(value) else value
        for name, value in found.items()
    }
