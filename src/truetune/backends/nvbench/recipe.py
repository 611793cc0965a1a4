"""The commands that build one benchmark, redirected so that any number of variants can build at once."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.backends.sources import SUFFIXES, Sources
from truetune.core.backend import Artifact
from truetune.core.digest import digest
from truetune.core.errors import InputError
from truetune.core.trial import Failure, Status
from truetune.workers.programs import run_program

BASE_MACROS = {"TUNE_BASE": "1"}
_WRITES = ("-o", "-MF")
_INCLUDE = re.compile(r"(?:-I|-isystem|-iquote)=?(.*)")
_LINK_DEPENDENCIES = re.compile(r"(?<=--dependency-file=).*")


@dataclass(frozen=True)
class Step:
    folder: Path
    words: Sequence[str]

    def after(self, *flags: str) -> list[str]:
        return [word for flag, word in zip(self.words, self.words[1:], strict=False) if flag in flags]

    def files(self) -> Iterator[Path]:
        """Yield the existing files that the step reads by name."""
        written = self.after(*_WRITES)
        for word in self.words[1:]:
            if word not in written and os.path.isfile(path := os.path.normpath(self.folder / word)):
                yield Path(path)

    def include_folders(self) -> Iterator[Path]:
        for word, following in zip(self.words, self.words[1:], strict=False):
            if flag := _INCLUDE.fullmatch(word):
                yield Path(os.path.normpath(self.folder / (flag[1] or following)))


@dataclass(frozen=True)
class Recipe:
    """The commands that build a benchmark. The last one writes the executable.

    The file named `header` holds a variant's macros, so each build gets its own copy.
    """

    steps: Sequence[Step]
    header: str

    def sources(self) -> list[Path]:
        files = (path for step in self.steps for path in step.files())
        return [path for path in files if path.suffix in SUFFIXES and path.name != self.header]

    def build(self, macros: Mapping[str, object]) -> Artifact | Failure:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="truetune-") as folder:
            definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
            Path(folder, self.header).write_text(f"#pragma once\n{definitions}")
            written = [word for step in self.steps for word in step.after(*_WRITES)]
            moved = {word: f"{folder}/{index}-{Path(word).name}" for index, word in enumerate(written)}
            for step in self.steps:
                command = [moved.get(word) or self._redirected(word, folder) for word in step.words]
                if failure := run_program(command, step.folder).build_failure():
                    return failure
            executable = Path(moved[self.steps[-1].after("-o")[-1]])
            if not executable.is_file():
                return Failure(Status.BUILD_FAILED, "the build ended well, but wrote no executable.")
            return executable_artifact(executable, time.perf_counter() - start)

    def _redirected(self, word: str, folder: str) -> str:
        if forced := re.fullmatch(rf"(-include=?|--include=|--pre-include=)?(?:.*/)?{re.escape(self.header)}", word):
            return f"{forced[1] or ''}{folder}/{self.header}"
        return _LINK_DEPENDENCIES.sub(lambda _: f"{folder}/link.d", word)


def executable_artifact(path: Path, build_s: float) -> Artifact:
    code = path.read_bytes()
    return Artifact(digest(code), code, details={"build_s": build_s})


class Inputs:
    """All that a recipe reads, as it was when the tuning began."""

    def __init__(self, recipe: Recipe) -> None:
        main, *others = recipe.sources()
        folders = list(dict.fromkeys(folder for step in recipe.steps for folder in step.include_folders()))
        sources = Sources(main, others, folders)
        written = {step.folder / word for step in recipe.steps for word in step.after(*_WRITES)}
        named = {path for step in recipe.steps for path in step.files() if path.name != recipe.header} - written
        libraries = [digest(path.read_bytes()) for path in sorted(named - sources.files.keys())]
        tools = sorted({step.words[0] for step in recipe.steps if shutil.which(step.words[0])})
        versions = [run_program([tool, "--version"], limit_s=60).stdout for tool in tools]
        self.fingerprint = digest(sources.fingerprint(), libraries, versions, [step.words for step in recipe.steps])
        self._stamps = {path: _stamp(path) for path in sources.files}

    def refuse_if_edited(self) -> None:
        """Stop if an input was edited. Builds read the user's files, so new code would be stored under the old key."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise InputError(f"{path} changed during the tuning. Run again to tune it as it is now.")


def _stamp(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
