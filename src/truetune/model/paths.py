"""Where files are."""

import inspect
import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def cache_folder() -> Path:
    """Return the folder for built code and for the Triton decorator's store."""
    if chosen := os.environ.get("TRUETUNE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truetune"


def locate(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path: beside the user's file that names it or, failing that, in the working folder."""
    frame = inspect.currentframe()
    folders: list[Path] = []
    while frame and not folders:
        file = frame.f_globals.get("__file__")
        if not frame.f_globals.get("__name__", "").startswith(f"{_PACKAGE.name}."):
            folders.append(Path(file).absolute().parent if file else Path.cwd())
        frame = frame.f_back
    candidates = [Path(os.path.normpath(folder / Path(path).expanduser())) for folder in (*folders, Path.cwd())]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])
