"""All that a benchmark's builds read, as the compiler lists it."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from truetune.backends.nvbench.recipe import BASE_MACROS, Recipe
from truetune.core.errors import InputError
from truetune.core.trial import Failure
from truetune.keys.digest import digest
from truetune.toolchain.file_hashes import file_hash, refuse_if_edited
from truetune.workers.programs import run_program

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')


class Inputs:
    """The files and tools of a variant's recipe and of base's, as they were when the tuning began.

    `read_by_base` is what the build tool recorded. Where it recorded nothing, the preprocessor is asked.
    """

    def __init__(self, recipe: Recipe, base: Recipe, read_by_base: Sequence[Path] = ()) -> None:
        listed = read_by_base or recipe.files_read(BASE_MACROS)
        if isinstance(listed, Failure):
            raise InputError(f"base does not build: {listed.detail}")
        steps = [*recipe.steps, *base.steps]
        folders = list(dict.fromkeys(os.fspath(folder) for step in steps for folder in step.include_folders()))
        headers = _with_skipped_includes([*listed, *recipe.sources()], folders)
        read = sorted({*headers, *recipe.libraries(), *base.libraries()})
        self._hashes = {path: file_hash(path) for path in read}
        tools = sorted({step.words[0] for step in steps if shutil.which(step.words[0])})
        versions = [run_program([tool, "--version"], limit_s=60).stdout for tool in tools]
        self.fingerprint = digest(list(self._hashes.values()), versions, [step.words for step in steps])

    def refuse_if_edited(self) -> None:
        refuse_if_edited(self._hashes)


def _with_skipped_includes(listed: Iterable[Path], folders: Sequence[str]) -> Iterable[Path]:
    """Add the headers that base skips by an #if, since a variant may include them."""
    pending = [os.fspath(path) for path in listed]
    known, asked = set(pending), set[str]()
    while pending:
        with open(path := pending.pop(), "rb") as file:
            includes = [(mark, os.fsdecode(name)) for mark, name in _INCLUDE.findall(file.read())]
        names = {name for _, name in includes}
        places = [(os.path.dirname(path), name) for mark, name in includes if mark == b'"']
        places += [(folder, name) for name in names - asked for folder in folders]
        asked |= names
        found = {each for place in places if os.path.isfile(each := os.path.normpath(os.path.join(*place)))} - known
        known |= found
        pending += found
    return map(Path, known)
