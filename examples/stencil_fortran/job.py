"""A seven-point stencil in Fortran with OpenMP, in 120 configs."""

import numpy as np

import truetune as tt


def arguments(n):
    old = np.asfortranarray(np.random.default_rng(0).random((n + 2,) * 3))
    return {"new": tt.Out(np.empty((n, n, n), order="F")), "old": old, "n": np.int32(n), "rate": np.float64(0.1)}


def reference(old, rate):
    neighbours = sum(np.roll(old, step, axis) for axis in range(3) for step in (-1, 1))
    return {"new": ((1 - 6 * rate) * old + rate * neighbours)[1:-1, 1:-1, 1:-1]}


job = tt.Job(
    tt.CKernel("stencil.F90", "diffuse", flags=["-fopenmp", "-march=native"]),
    space=tt.Space(
        {"TILE_I": [16, 32, 64, 128], "TILE_J": [2, 4, 8, 16, 64], "UNROLL": [1, 2, 4], "THREADS": [1, 2]},
        default={"TILE_I": 32, "TILE_J": 8, "UNROLL": 1, "THREADS": 1},
    ),
    workloads={"n": [128]},
    arguments=arguments,
    reference=reference,
    metrics={"GB/s": lambda seconds, n: 16 * n**3 / seconds / 1e9},
)
