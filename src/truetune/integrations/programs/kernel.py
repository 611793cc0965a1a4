"""`tt.CapturedKernel`: the kernel of a job that `truetune capture` wrote."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from truetune.backends.triton.captured import CapturedBackend, CapturedOp, launch_of
from truetune.backends.triton.kernel import as_tritons, defined_in
from truetune.capture.saved import SavedLaunch
from truetune.capture.tiles import TRITONS_DEFAULTS, changes_of
from truetune.cases.inputs import Inputs, WholeCase
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Backend
from truetune.core.errors import InputError, placed, suggest
from truetune.core.paths import locate
from truetune.core.workload import Workload
from truetune.formats.files import read_text
from truetune.integrations.programs.files import KERNEL, read_launches
from truetune.space.space import Space


class CapturedKernel:
    """A Triton kernel with the launches that were saved of it. Each config gets the grid that goes with its tiles.

    Args:
        path: the `launches.json` of a capture. The kernel's source and the tensors' values are beside it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = (file := locate(path)).parent
        self._launches = read_launches(file)
        self.name = self._launches.name
        with placed(self._folder / KERNEL):
            self._source = read_text(self._folder / KERNEL, whole=True).replace("\r\n", "\n")
        self.kernel = defined_in(self._folder / KERNEL, self._launches.function)

    def arguments(self, call: str, seed: int = 0) -> WholeCase:
        """Pass this as the job's `arguments`. Further seeds give an earlier launch of the kind, if one was saved."""
        if call not in self._launches.calls:
            raise InputError(f"no launch was saved of the call {call}. {suggest(str(call), self._launches.calls)}")
        saved = self._launches.calls[call]
        return WholeCase(functools.partial(_case, saved[seed % len(saved)], self._folder, seed))

    def space(self) -> Space:
        raise InputError("a job with a captured kernel needs space=tt.Space(...).")

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        from truetune.capture.source import source_hash

        if job.arguments != self.arguments or job.reference is not None:
            raise InputError("a captured kernel takes arguments=kernel.arguments, and its default is the reference.")
        own, known = job.space.default, [*self.kernel.arg_names, *TRITONS_DEFAULTS]
        if unknown := [name for name in job.space.parameters if name not in known]:
            raise InputError(f"{self.name} has no argument {unknown[0]}. {suggest(unknown[0], known)}")
        if own is None or any(changes_of(own, launch_of(each).numbers) for each in cases):
            raise InputError(f"the default of {self.name} must be the program's own setting, as it was captured.")
        op = CapturedOp(self.kernel, functools.partial(as_tritons, self.kernel.arg_names))
        return CapturedBackend(op, source_hash(self._source), cases, own)


def _case(launch: SavedLaunch, folder: Path, seed: int, inputs: Inputs, workload: Workload, gpu: int | None) -> Case:
    import torch

    from truetune.capture.saving import case_from
    from truetune.toolchain.triton.internals import interpreting

    is_on_gpu = gpu is not None and not interpreting() and torch.cuda.is_available()
    device = torch.device("cuda", gpu) if is_on_gpu else torch.device("cpu")
    return case_from(launch, folder, inputs, workload, seed, device)
