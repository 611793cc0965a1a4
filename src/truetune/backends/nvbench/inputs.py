"""All that a benchmark's builds read, as the compiler lists it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from truetune.backends.nvbench.recipe import BASE_MACROS, BuildRecipe
from truetune.core.errors import InputError
from truetune.core.trial import Failure
from truetune.keys.digest import digest
from truetune.toolchain.includes import with_skipped_includes
from truetune.toolchain.watched import WatchedFiles
from truetune.workers.programs import run_program


class BuildInputs(WatchedFiles):
    """The files and tools of a variant's recipe and of base's, as they were when the tuning began.

    `read_by_base` is what the build tool recorded. Where it recorded nothing, the preprocessor is asked.
    """

    def __init__(self, recipe: BuildRecipe, base: BuildRecipe, read_by_base: Sequence[Path] = ()) -> None:
        listed = read_by_base or recipe.files_read(BASE_MACROS)
        if isinstance(listed, Failure):
            raise InputError(f"base does not build: {listed.detail}")
        steps = [*recipe.steps, *base.steps]
        folders = list(dict.fromkeys(os.fspath(folder) for step in steps for folder in step.include_folders()))
        headers = with_skipped_includes([*listed, *recipe.sources()], folders)
        super().__init__(sorted({*headers, *recipe.libraries(), *base.libraries()}))
        tools = sorted({step.words[0] for step in steps if shutil.which(step.words[0])})
        versions = [run_program([tool, "--version"], limit_s=60).stdout for tool in tools]
        self.fingerprint = digest(list(self.hashes().values()), versions, [step.words for step in steps])
