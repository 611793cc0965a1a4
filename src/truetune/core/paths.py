"""Where files are."""

import inspect
import os
from difflib import get_close_matches
from pathlib import Path

from truetune.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def cache_folder() -> Path:
    """Return the folder for built code and for the Triton decorator's store."""
    if chosen := os.environ.get("TRUETUNE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truetune"


def locate(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path: beside the user's file that names it or, failing that, in the working folder."""
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str) or "\0" in os.fspath(path):
        raise InputError(f"a path must be a string or a pathlib.Path, with no NUL character, not {path!r}.")
    frame = inspect.currentframe()
    folders: list[Path] = []
    while frame and not folders:
        file = frame.f_globals.get("__file__")
        if not frame.f_globals.get("__name__", "").startswith(f"{_PACKAGE.name}."):
            folders.append(Path(file).absolute().parent if file else Path.cwd())
        frame = frame.f_back
    candidates = [tidy(folder / os.path.expanduser(path)) for folder in (*folders, Path.cwd())]
    return next((candidate for candidate in candidates if os.path.exists(candidate)), candidates[0])


def tidy(path: Path) -> Path:
    """Return an absolute path without `..`. After a symbolic link, `..` leads to the parent of the link's target."""
    tidied = Path(path.anchor)
    for part in path.parts[1:]:
        if part != "..":
            tidied /= part
        else:
            tidied = (Path(os.path.realpath(tidied)) if os.path.islink(tidied) else tidied).parent
    return tidied


def similar_file(path: Path) -> str:
    """Return a sentence that offers a file like a missing one, from the nearest folder that exists; or nothing."""
    folder = next((each for each in path.parents if os.path.isdir(each)), path.parent)
    try:
        names = [each.name for each in os.scandir(folder) if each.is_file()]
    except OSError:
        return ""
    return "".join(f" Did you mean {folder / name}?" for name in get_close_matches(path.name, names, n=1))
