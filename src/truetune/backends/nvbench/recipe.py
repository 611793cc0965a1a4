"""The commands that build one benchmark, redirected so that any number of variants can build at once."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from truetune.core.backend import Artifact
from truetune.core.trial import Failure, Status
from truetune.keys.digest import digest
from truetune.toolchain.includes import files_in_makefile
from truetune.toolchain.nvcc import code_for
from truetune.toolchain.sources import SUFFIXES
from truetune.workers.programs import run_program
from truetune.workers.reaper import scratch_folder

BASE_MACROS = {"TUNE_BASE": "1"}
NATIVE = "-arch=native"
_WRITES = ("-o", "-MF")
_INCLUDE = re.compile(r"(?:-I|-isystem|-iquote)=?(.*)")
_LINK_DEPENDENCIES = re.compile(r"(?<=--dependency-file=).*")


def existing(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return the files among these names, which start from `folder`."""
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return [Path(path) for path in paths if os.path.isfile(path)]


@dataclass(frozen=True)
class BuildStep:
    folder: Path
    words: Sequence[str]

    def after(self, *flags: str) -> list[str]:
        return [word for flag, word in zip(self.words, self.words[1:], strict=False) if flag in flags]

    def files(self) -> list[Path]:
        """Return the existing files that the step reads by name."""
        written = self.after(*_WRITES)
        return existing(self.folder, (word for word in self.words[1:] if word not in written))

    def without_outputs(self) -> list[str]:
        """Return the words of a command that compiles, without those that write or link files."""
        valued = (*_WRITES, "-MT", "-MQ")
        dropped = {*valued, *self.after(*valued), "-c", "-MD", "-MMD"}
        kept = (word for word in self.words[1:] if word not in dropped and not word.endswith((".a", ".o", ".so")))
        return [self.words[0], *kept]

    def include_folders(self) -> Iterator[Path]:
        for word, following in zip(self.words, self.words[1:], strict=False):
            if flag := _INCLUDE.fullmatch(word):
                yield Path(os.path.normpath(self.folder / (flag[1] or following)))


@dataclass(frozen=True)
class BuildRecipe:
    """The commands that build a benchmark. The last one writes the executable.

    The file named `header` holds a variant's macros, so each build gets its own copy.
    """

    steps: Sequence[BuildStep]
    header: str

    def sources(self) -> list[Path]:
        files = (path for step in self.steps for path in step.files())
        return [path for path in files if path.suffix in SUFFIXES and path.name != self.header]

    def libraries(self) -> set[Path]:
        """Return the files that the steps name, apart from those that they write."""
        written = {Path(os.path.normpath(step.folder / word)) for step in self.steps for word in step.after(*_WRITES)}
        return {path for step in self.steps for path in step.files() if path.name != self.header} - written

    def files_read(self, macros: Mapping[str, object]) -> list[Path] | Failure:
        """Return the headers of a build, by running only the preprocessor."""
        found: list[Path] = []
        with self._own_header(macros) as folder:
            for step in (each for each in self.steps if BuildRecipe([each], self.header).sources()):
                words = [self._redirected(word, folder) for word in step.without_outputs()]
                ending = run_program([*words, "-M", "-MP"], step.folder)
                if failure := ending.build_failure():
                    return failure
                found += files_in_makefile(ending.stdout, step.folder)
            return [Path(os.path.normpath(path)) for path in found if not path.is_relative_to(folder)]

    def build(self, macros: Mapping[str, object], cc: str = "") -> Artifact | Failure:
        """With a compute capability, build for that where the commands ask for the machine's own.

        A build that an #error stops is screened. The preprocessor ends at that line, so it costs little.
        """
        start = time.perf_counter()
        target = {NATIVE: code_for("sm_" + cc.replace(".", ""))} if cc else {}
        stops_early = {"NVCC_APPEND_FLAGS": f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -Xcompiler=-Wfatal-errors"}
        with self._own_header(macros) as folder:
            written = [word for step in self.steps for word in step.after(*_WRITES)]
            moved = {word: f"{folder}/{index}-{Path(word).name}" for index, word in enumerate(written)} | target
            for step in self.steps:
                command = [moved.get(word) or self._redirected(word, folder) for word in step.words]
                ending = run_program(command, step.folder, env=stops_early)
                if failure := ending.build_failure():
                    return _rejection(ending.log) or failure
            executable = Path(moved[self.steps[-1].after("-o")[-1]])
            if not executable.is_file():
                return Failure(Status.BUILD_FAILED, "the build ended well, but wrote no executable.")
            return executable_artifact(executable, time.perf_counter() - start)

    @contextmanager
    def _own_header(self, macros: Mapping[str, object]) -> Iterator[str]:
        """Give a folder for one build, with the header that defines its macros."""
        with scratch_folder() as folder:
            definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
            Path(folder, self.header).write_text(f"#pragma once\n{definitions}")
            yield folder

    def _redirected(self, word: str, folder: str) -> str:
        if forced := re.fullmatch(rf"(-include=?|--include=|--pre-include=)?(?:.*/)?{re.escape(self.header)}", word):
            return f"{forced[1] or ''}{folder}/{self.header}"
        return _LINK_DEPENDENCIES.sub(lambda _: f"{folder}/link.d", word)


def _rejection(log: str) -> Failure | None:
    """Return a screening if the first error is an #error line. Clang shows that only in the line that it quotes.

    >>> _rejection('/a/b.cu:7:4: error: #error "Too few"\\n    7 | #  error "Too few"').detail
    'b.cu, line 7 rules it out: Too few.'
    """
    first = re.search(r"(?m)^(?:.*/)?(.*?):(\d+):\d+: (?:fatal )?error: (.*)\n?(.*)", log)
    if not first or not (first[3].startswith("#error") or re.match(r"[\s\d|]*#\s*error\b", first[4])):
        return None
    reason = first[3].removeprefix("#error").strip(' ".')[:400] or "#error"
    return Failure(Status.SCREENED, f"{first[1]}, line {first[2]} rules it out: {reason}.")


def executable_artifact(path: Path, build_s: float | None) -> Artifact:
    code = path.read_bytes()
    return Artifact(digest(code), code, details={"build_s": build_s})
