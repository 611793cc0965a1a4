"""Building a command's configs, and knowing when stored times of them are stale."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from truetune.backends.command.program import Program
from truetune.backends.command.runner import CommandRunner
from truetune.backends.command.templates import BUILD, SCRATCH, fill, names_in
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.faults import require_room
from truetune.core.notices import Kind, Notice
from truetune.core.traits import Building, Checking, Cutoff, Sampling, Traits
from truetune.core.trial import Failure
from truetune.core.workload import Workload
from truetune.devices.host.cpu import this_cpu
from truetune.keys.digest import digest
from truetune.toolchain.sources import SUFFIXES, Sources
from truetune.verify.tolerance import tolerance_from
from truetune.workers.programs import run_program

_FOLDERS = {BUILD: "{build}", SCRATCH: "{scratch}"}  # they differ every time, so keys keep their placeholders


class CommandBackend(Backend):
    kind = "CommandBackend"

    def __init__(self, command: Program, job: Job) -> None:
        self._command = command
        self._tolerance = None if job.tolerance is None else tolerance_from(job.tolerance)
        self._hashes: dict[Path, str] = {}
        self.notices: list[Notice] = [] if command.output else [Notice(Kind.NO_COMMAND_OUTPUT)]
        self._check_placeholders(job)
        for words in (command.build, command.run):
            if words and not names_in(words[:1]) and self._program(fill(words[0], {})) is None:
                raise InputError(f"{words[0]} is not an executable in {command.folder} or on the PATH.")
        self.traits = Traits(
            Building(cached=False, disturbs_timing=True),  # nothing says what a build reads
            checking=Checking(command.output is not None),
            sampling=Sampling(resolution=0.02),
            cutoff=Cutoff(1.0),
        )

    def _check_placeholders(self, job: Job) -> None:
        command, given = self._command, [*job.space.parameters, *job.workloads[0].values]
        used = names_in([*command.run, *command.build, *command.env.values()])
        if clashes := _FOLDERS.keys() & given:
            name = min(clashes)
            raise InputError(
                f"{{{name}}} stands for a folder, so no parameter or axis can be called {name}. Rename it."
            )
        if unknown := (used | names_in([command.output or ""])) - {*given, *_FOLDERS}:
            name = min(unknown)
            hint = suggest(name, [*given, *_FOLDERS])
            raise InputError(f"the command uses {{{name}}}, which is not a parameter or a workload axis. {hint}")
        self.notices += [Notice(Kind.UNUSED_BY_COMMAND, name=name) for name in given if name not in used]

    def fingerprint(self) -> str:
        command = self._command
        files = [self._hash(file) for source in command.sources for file in _files_under(source)]
        pattern = command.pattern and command.pattern.pattern
        return digest(pattern, command.unit_s, command.output, self._tolerance, files)

    def source_fingerprint(self) -> str:
        """Return a hash of `sources`, and of the files that the commands name whatever the config and workload."""
        command = self._command
        fixed = [fill(word, {}) for word in (*command.build, *command.run) if not names_in([word])]
        named = [self._program(word) or command.folder / word.rpartition("=")[2] for word in fixed]
        files = [*named, *(file for source in command.sources for file in _files_under(source))]
        written = command.output and command.folder / command.output
        return digest([each for path in files if path != written and (each := self._hash(path))])

    def devices(self) -> list[Device]:
        return [this_cpu()]

    def launch(self, config: Config, workload: Workload) -> Any:
        return self._described(self._command.run, config | workload.values)

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return super().build_limit_s(trial_timeout or 300.0)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return digest(self._described(self._command.build, config | workload.values)) if self._command.build else ""

    def _described(self, templates: list[str], given: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return a command's arguments and environment, with a hash of each file that they name."""
        command, values = self._command, {**given, **_FOLDERS}
        words = [fill(each, values) for each in templates]
        named = [self._program(words[0]), *(command.folder / word.rpartition("=")[2] for word in words[1:])]
        written = command.output and command.folder / fill(command.output, values)
        files = [self._hash(path) for path in named if path and path != written]
        return words, {name: fill(each, values) for name, each in command.env.items()}, files

    def _program(self, word: str) -> Path | None:
        path = self._command.env.get("PATH")
        found = shutil.which(self._command.folder / word if os.sep in word else word, path=path)
        return Path(found) if found else None

    def _hash(self, path: Path) -> str:
        """Return a hash of a file as it was when first asked for, with all that it includes if it is C."""
        if path not in self._hashes:
            self._hashes[path] = ""
            if os.path.isfile(path) and path.suffix in SUFFIXES:
                self._hashes[path] = Sources(path, [], [self._command.folder]).fingerprint()
            elif os.path.isfile(path) and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    self._hashes[path] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._hashes[path]

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        command = self._command
        if not command.build:
            return Artifact("")
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
            values = {**config, **workload.values, BUILD: folder, SCRATCH: scratch}
            env = {name: fill(each, values) for name, each in command.env.items()}
            ending = run_program([fill(each, values) for each in command.build], command.folder, env=env)
            if failure := ending.build_failure():
                return failure
            require_room(folder, 1)  # a script need not notice that a file was cut short
            code = _packed(Path(folder))
        return Artifact(digest(code), code)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        return nullcontext(CommandRunner(self._command, case, self._tolerance))


def _files_under(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = []
    for parent, folders, names in os.walk(source):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _packed(folder: Path) -> bytes:
    """Return a folder as an archive that is equal for equal files, so that equal builds are measured once."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(folder, ".", filter=lambda member: member.replace(mtime=0))
    return archive.getvalue()
