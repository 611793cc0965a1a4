"""The jobs of `truetune demo`: a matrix transpose, with a bug that some configs expose."""

from pathlib import Path
from typing import Any

import numpy as np

from truetune.backends.c.kernel import CKernel
from truetune.backends.cuda.kernel import CudaKernel
from truetune.cases.job import Job
from truetune.core.arguments import Out
from truetune.space.space import Space


def _arguments(n: int) -> dict[str, Any]:
    x = np.random.default_rng(0).random((n, n), np.float32)
    return {"y": Out(np.empty_like(x)), "x": x, "n": np.int32(n)}


def _job(kernel: CKernel | CudaKernel, space: Space, n: int) -> Job:
    return Job(kernel, space, workloads={"n": [n]}, arguments=_arguments, reference=lambda x: {"y": x.T})


def c_job() -> Job:
    sizes = [1, 4, 8, 16, 32, 48]
    space = Space({"ROWS": sizes, "COLUMNS": sizes}, default={"ROWS": 1, "COLUMNS": 1})
    return _job(CKernel(Path(__file__).with_name("transpose.c"), "transpose"), space, 1024)


def cuda_job() -> Job:
    kernel = CudaKernel(
        Path(__file__).with_name("transpose.cu"),
        "transpose",
        grid=lambda n, TILE: (n // TILE, n // TILE),
        block=lambda TILE, ROWS: (TILE, ROWS),
    )
    parameters = {"TILE": [8, 16, 32, 48, 64], "ROWS": [2, 4, 8, 16, 32], "PAD": [0, 1]}
    return _job(kernel, Space(parameters, "TILE % ROWS == 0", {"TILE": 32, "ROWS": 32, "PAD": 0}), 4096)
