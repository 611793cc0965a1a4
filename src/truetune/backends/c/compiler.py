"""Running the system's C or C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.core.digest import digest
from truetune.core.errors import InputError

# Without -Bsymbolic, a kernel named like a function of the C library would call that one instead.
_SHARED = ["-shared", "-fPIC", "-pipe", "-fstack-usage", *(["-Wl,-Bsymbolic"] if sys.platform == "linux" else [])]
_NO_ROOM = ("No space left on device", "Disk quota exceeded", "File size limit exceeded", "File too large")


@dataclass(frozen=True)
class Library:
    log: str
    code: bytes = b""  # empty if the source did not compile
    stack_bytes: int = 0  # the largest frame


class Compiler:
    def __init__(self, given: str | None, cplusplus: bool) -> None:
        variable, usual = ("CXX", ("c++", "g++", "clang++")) if cplusplus else ("CC", ("cc", "gcc", "clang"))
        chosen = given or os.environ.get(variable) or next(filter(shutil.which, usual), usual[0])
        self.cplusplus, self._command = cplusplus, shlex.split(os.fspath(chosen))
        found = shutil.which(self._command[0])
        if found is None:
            raise InputError(f"the compiler {self._command[0]} was not found. Install one, or set {variable}.")
        self._command[0] = os.path.abspath(found)
        self.fingerprint = self.identify()

    def identify(self) -> str:
        """Return a hash of the compiler that the calling machine has, which in a cluster may not be `fingerprint`."""
        version = subprocess.run([*self._command, "--version"], capture_output=True, check=False).stdout
        return digest(self._command[1:], version, Path(self._command[0]).read_bytes())

    def build(self, source: str, flags: Sequence[str], folder: Path | None = None) -> Library:
        """Compile a text into a shared library, working in `folder`."""
        with tempfile.TemporaryDirectory() as scratch:
            file, library = Path(scratch, "variant.cpp" if self.cplusplus else "variant.c"), Path(scratch, "variant.so")
            file.write_text(source, errors="surrogateescape")
            command = [*self._command, "-O3", *_SHARED, str(file), "-o", str(library), *flags, "-lm"]
            done = subprocess.run(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=os.environ | {"LC_ALL": "C"}
            )
            log = done.stdout.decode(errors="replace")
            if done.returncode or not library.exists():
                if any(cause in log for cause in _NO_ROOM):
                    raise InputError(f"the disk of {tempfile.gettempdir()} is full. Free some space, or set TMPDIR.")
                return Library(log or f"the compiler ended with status {done.returncode}")
            rows = [
                row.split("\t") for each in Path(scratch).glob("*.su") for row in each.read_text("latin-1").splitlines()
            ]
            return Library(log, library.read_bytes(), max((int(row[-2]) for row in rows), default=0))
