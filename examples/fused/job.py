"""Tune a CUB kernel that fuses argsort, scan and top-k. Variants that cannot fit are screened before any build."""

import numpy as np

import truetune as tt
from truetune.resources import Argsort, Scan, TopK, footprint

COLUMNS, K = 2000, 32
ALGORITHMS = ["raking", "raking_memoize", "warp_scans"]  # in the order of fused.cu

space = tt.Space(
    {
        "THREADS": [128, 192, 256, 384, 512, 1024],
        "ITEMS": [2, 4, 6, 8, 11, 16],
        "BITS": [4, 5, 6, 7],
        "SCAN": range(len(ALGORITHMS)),
        "REUSE": [0, 1],
    },
    where=[f"THREADS * (ITEMS - 1) < {COLUMNS} <= THREADS * ITEMS"],  # the fewest items that cover a row
    default={"THREADS": 512, "ITEMS": 4, "BITS": 4, "SCAN": 0, "REUSE": 0},
)


def needs(THREADS, ITEMS, BITS, SCAN, REUSE):
    operations = [
        Argsort(COLUMNS, radix_bits=BITS),
        Scan(COLUMNS, algorithm=ALGORITHMS[SCAN]),
        TopK(COLUMNS, k=K, index_bytes=0, radix_bits=BITS),
    ]
    block = footprint(operations, THREADS, ITEMS)
    shared_bytes = block.reused_bytes if REUSE else block.separate_bytes
    return {"threads": THREADS, "shared_bytes": shared_bytes, "static_shared_bytes": shared_bytes}


def arguments(rows):
    rng = np.random.default_rng(0)
    shape = (rows, COLUMNS)
    ranks = rng.permuted(np.tile(np.arange(COLUMNS, dtype=np.uint32), (rows, 1)), axis=1)
    return {
        "order": tt.Out(np.empty(shape, np.int32)),
        "totals": tt.Out(np.empty(shape, np.int32)),
        "top": tt.Out(np.empty((rows, K), np.int32)),
        "keys": ranks * np.uint32(2_654_435_761),  # an odd factor spreads them over 32 bits and keeps them distinct
        "weights": rng.integers(-1000, 1000, shape, np.int32),
        "columns": np.int32(COLUMNS),
        "k": np.int32(K),
    }


def reference(keys, weights):
    order = np.argsort(keys, axis=1).astype(np.int32)
    totals = np.cumsum(np.take_along_axis(weights, order, axis=1), axis=1, dtype=np.int32)
    return {"order": order, "totals": totals, "top": -np.sort(-totals, axis=1)[:, :K]}


job = tt.Job(
    tt.CudaKernel("fused.cu", "fused", grid=lambda rows: rows, block=lambda THREADS: THREADS),
    space=space,
    workloads={"rows": [2048]},
    arguments=arguments,
    reference=reference,
    needs=needs,
)
