"""A split-K GEMM, tuned through its host function: 144 configs from 36 builds, since `splits` is an argument."""

import numpy as np

import truetune as tt


def arguments(m, n, k, seed):
    random = np.random.default_rng(seed)
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
    c, partial = np.empty((m, n), np.float32), np.zeros((32, m, n), np.float32)
    return {"c": tt.Out(c), "a": a, "b": b, "partial": tt.Scratch(partial), "m": m, "n": n, "k": k}


job = tt.Job(
    tt.CudaLauncher("split_k.cu", "gemm<BM, BN, BK, TM>"),
    space=tt.Space(
        {"BM": [32, 64, 128], "BN": [32, 64, 128], "BK": [16, 32], "TM": [4, 8], "splits": [4, 8, 16, 32]},
        default={"BM": 64, "BN": 64, "BK": 16, "TM": 4, "splits": 8},
    ),
    workloads={"m": [256], "n": [256], "k": [8192]},
    check_on={"m": [250], "k": [1001]},
    arguments=arguments,
    reference=lambda a, b: {"c": a @ b},
    name="split_k",
)
