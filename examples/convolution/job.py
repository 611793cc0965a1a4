"""A 2-D convolution, with its filter in constant memory and its tile in dynamic shared memory."""

import numpy as np

import truetune as tt

SIDE = 9


def arguments(size):
    random = np.random.default_rng(0)
    return {
        "output": tt.Out(np.empty((size, size), np.float32)),
        "image": random.random((size + SIDE - 1, size + SIDE - 1), np.float32),
        "size": np.int32(size),
        "weights": tt.Constant(random.standard_normal((SIDE, SIDE), np.float32)),
    }


def reference(image, weights, size):
    return {"output": sum(weights[i, j] * image[i : i + size, j : j + size] for i, j in np.ndindex(SIDE, SIDE))}


job = tt.Job(
    tt.CudaKernel(
        "convolution.cu",
        "convolve",
        grid=lambda size, BX, BY, TX, TY: (size // (BX * TX), size // (BY * TY)),
        block=lambda BX, BY: (BX, BY),
        shared_bytes=lambda BX, BY, TX, TY, STAGED: STAGED * 4 * (BX * TX + SIDE - 1) * (BY * TY + SIDE - 1),
    ),
    space=tt.Space(
        {"BX": [32, 64, 128], "BY": [2, 4, 8], "TX": [1, 2], "TY": [1, 2, 4, 8], "STAGED": [False, True]},
        where=["size % (BX * TX) == 0", "size % (BY * TY) == 0"],
        default={"BX": 32, "BY": 8, "TX": 1, "TY": 1, "STAGED": False},
    ),
    workloads={"size": [2048]},
    arguments=arguments,
    reference=reference,
)
