"""Running the system's C, C++ or Fortran compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.keys.digest import digest
from truetune.toolchain.flags import Flag, parse_flags
from truetune.workers.printing import Printed
from truetune.workers.programs import MOST_LOG, MOST_OUTPUT, compiler_crash, stop_if_machine_failed
from truetune.workers.reaper import scratch_folder

FORTRAN_SUFFIXES = ".f", ".for", ".ftn", ".fpp", ".f90", ".f95", ".f03", ".f08"  # in either case

_USUAL = {"c": ("CC", "cc", "gcc", "clang"), "c++": ("CXX", "c++", "g++", "clang++"), "fortran": ("FC", "gfortran")}
_LINUX = sys.platform == "linux"
# Without -Bsymbolic, a kernel named like a function of the C library would call that one instead.
_SHARED = ["-shared", "-fPIC", "-fstack-usage", *(["-Wl,-Bsymbolic"] if _LINUX else [])]
# The loader gives all libraries in a process one copy of an exported C++ static, so variants would share their state.
_EXPORTS = "{ global: truetune_*; local: *; };"


@dataclass(frozen=True)
class CompiledLibrary:
    log: str
    code: bytes = b""  # empty if the source did not compile
    stack_bytes: int = 0  # the largest frame
    crash: str = ""  # how the compiler was killed, if it was
    report: str = ""  # what it printed on standard output
    failed: bool = False


class Compiler:
    """A host compiler. `given` is a command such as "gcc" or "sh wrap.sh", whose relative paths start from `base`."""

    def __init__(self, given: str | os.PathLike[str] | None, language: str, base: Path | None = None) -> None:
        variable, *usual = _USUAL[language]
        self.cplusplus, self.usual = language == "c++", next(filter(shutil.which, usual), usual[0])
        program, *words = _split(given or os.environ.get(variable) or self.usual, "compiler" if given else variable)
        base = base if base and given else Path.cwd()
        found = (os.sep in program and shutil.which(base / program)) or shutil.which(program)
        if not found:
            raise InputError(f"the compiler {program} was not found. Install one, or set {variable}.")
        self._words = words
        self.arguments = [each for word in words for each in _argument(word, base)]
        self.command = [os.path.abspath(found), *(each.spelled("") for each in self.arguments)]
        self.fingerprint = self.identify()

    def identify(self) -> str:
        """Return a hash of the compiler that the calling machine has, which in a cluster may not be `fingerprint`."""
        try:
            done = subprocess.run([*self.command, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            stop_if_raised(error, self.command[0])
            advice = "A script needs a first line such as #!/bin/sh."
            raise InputError(f"the compiler {self.command[0]} cannot be run: {error.strerror}. {advice}") from None
        if done.returncode:
            stop_if_machine_failed(self.command[0], done.returncode, done.stderr)
        files = [Path(self.command[0]), *(each.path for each in self.arguments if each.path and each.path.is_file())]
        from_files = [each.text for each in self.arguments] if any(word[:1] == "@" for word in self._words) else []
        return digest(self._words + from_files, done.stdout, *(file.read_bytes() for file in files))

    def build(
        self, source: str, flags: Sequence[str], folder: Path | None = None, env: Mapping[str, str] = {}
    ) -> CompiledLibrary:
        """Compile a text, working in `folder`, into a shared library that exports only names like `truetune_*`."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "variant.cpp" if self.cplusplus else "variant.c")
            file.write_text(source, errors="surrogateescape")
            if _LINUX and not any(re.search(r"-version-script\b", flag) for flag in flags):  # the linker takes only one
                Path(scratch, "exports").write_text(_EXPORTS)
                flags = [*flags, "-Xlinker", f"--version-script={scratch}/exports"]
            return self._run(scratch, ["-pipe", str(file), *flags], folder, env)

    def build_fortran(self, words: Sequence[str], folder: Path, env: Mapping[str, str]) -> CompiledLibrary:
        """Compile the files among `words` into a shared library. The files of their modules are thrown away."""
        with scratch_folder() as scratch:
            return self._run(scratch, [f"-J{scratch}", f"-I{scratch}", *words], folder, env)

    def _run(self, scratch: str, words: Sequence[str], folder: Path | None, env: Mapping[str, str]) -> CompiledLibrary:
        library, env = Path(scratch, "variant.so"), {**os.environ, **env, "LC_ALL": "C", "TMPDIR": scratch}
        command = [*self.command, "-O3", *_SHARED, "-o", str(library), *words, "-lm"]
        with Printed(MOST_OUTPUT) as output, Printed(MOST_LOG) as errors:
            done = subprocess.run(command, cwd=folder, stdout=output.writer, stderr=errors.writer, env=env)
        stdout, stderr = output.finish(), errors.finish()
        log, report = (each.decode(errors="replace") for each in (stderr or stdout[-MOST_LOG:], stdout))
        if not done.returncode and "-fsyntax-only" in words and not library.exists():
            return CompiledLibrary(log, report=report)
        if done.returncode or not library.exists():
            stop_if_machine_failed(self.command[0], done.returncode, stderr or stdout)
            crash = compiler_crash(done.returncode, log)
            return CompiledLibrary(
                log or crash or f"the compiler ended with status {done.returncode}", crash=crash, failed=True
            )
        return CompiledLibrary(log, library.read_bytes(), _largest_frame(Path(scratch)), report=report)


def _largest_frame(folder: Path) -> int:
    """Return the most bytes of stack that one function takes, from the files that -fstack-usage wrote."""
    rows = (row for file in folder.glob("*.su") for row in file.read_text("latin-1").splitlines())
    return max((int(row.split("\t")[-2]) for row in rows), default=0)


def _split(command: object, what: str) -> list[str]:
    if isinstance(command, os.PathLike) and os.path.isfile(command):
        return [os.fspath(command)]
    try:
        words = shlex.split(os.fsdecode(command)) if isinstance(command, str | os.PathLike) else []
    except ValueError:  # a quote is left open
        words = []
    if not words or "\0" in "".join(words):
        raise InputError(f'{what} must be a command such as "gcc" or "clang -m64", not {command!r}.')
    return words


def _argument(word: str, base: Path) -> list[Flag]:
    """Return a word of the compiler's command, with its path made absolute: builds run in another folder."""
    if not word.startswith("-") and os.path.isfile(base / word):
        return [Flag("", base / word, "input")]
    return parse_flags([word], base) if len(word) > 2 and word.startswith(("@", "-I", "-L", "-Wl,")) else [Flag(word)]
