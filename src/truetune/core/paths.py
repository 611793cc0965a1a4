"""Where files are."""

import inspect
import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from truetune.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def cache_folder() -> Path:
    """Return the folder for built code and for the Triton decorator's store."""
    if chosen := os.environ.get("TRUETUNE_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truetune"
    except RuntimeError:
        raise InputError("this user has no home folder to hold the cache. Set TRUETUNE_CACHE_DIR.") from None


def checked_path(path: object, what: str) -> str:
    """Return a user's path as a string, or refuse it under the name `what`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{what} must be a string or a pathlib.Path, with no NUL character, not {path!r}.")
    return text


def locate_all(given: object, what: str) -> list[Path]:
    """Locate one path, or each of a list."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    return [locate(checked_path(each, f"a path in {what}")) for each in listed]


def locate(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path: beside the user's file that names it or, failing that, in the working folder."""
    path = os.path.expanduser(checked_path(path, "a path"))
    candidates = [tidy(folder / path) for folder in (_callers_folder(), Path.cwd())]
    return next((candidate for candidate in candidates if os.path.exists(candidate)), candidates[0])


def _callers_folder() -> Path:
    """Return the folder of the nearest caller outside truetune. Without a file, that is the working folder."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{_PACKAGE.name}."):
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return Path(file).absolute().parent if file else Path.cwd()


def tidy(path: Path) -> Path:
    """Return an absolute path without `..`. After a symbolic link, `..` leads to the parent of the link's target."""
    tidied = Path(path.anchor)
    for part in path.parts[1:]:
        if part != "..":
            tidied /= part
        elif os.path.islink(tidied):
            tidied = Path(os.path.realpath(tidied)).parent
        else:
            tidied = tidied.parent
    return tidied


def similar_file(path: Path) -> str:
    """Return a sentence that offers a file like a missing one, from the nearest folder that exists; or nothing."""
    folder = next((each for each in path.parents if os.path.isdir(each)), path.parent)
    try:
        names = [each.name for each in os.scandir(folder) if each.is_file()]
    except OSError:
        return ""
    close = get_close_matches(path.name, names, n=1)
    return f" Did you mean {folder / close[0]}?" if close else ""
