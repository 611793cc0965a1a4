"""Storage sizes and occupancy equal NVIDIA's own. TRUETUNE_FUZZ=N multiplies the random cases by N."""

import csv
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from truetune import InputError, resources

FUZZ = int(os.environ.get("TRUETUNE_FUZZ", "1"))
TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long", 16: "unsigned __int128"}
SCANS = ["raking", "raking_memoize", "warp_scans"]
REDUCTIONS = ["raking", "raking_commutative_only", "warp_reductions"]
CAPABILITIES = ["7.5", "8.0", "8.6", "8.7", "8.8", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1"]


def rows(path):
    with path.open() as file:
        return [
            {key: int(text) if text.isdigit() else text for key, text in row.items()} for row in csv.DictReader(file)
        ]


@pytest.fixture(scope="module")
def nvcc():
    return shutil.which("nvcc") or pytest.skip("needs the CUDA toolkit")


def test_storage_equals_every_recorded_size(shared):
    table = rows(shared / "resources" / "cub_temp_storage.csv")

    def predicted(row):
        if row["primitive"] == "radix_sort":
            names = ["threads", "items", "key_bytes", "value_bytes", "radix_bits"]
            return resources.radix_sort_bytes(*(row[name] for name in names))
        return getattr(resources, f"{row['primitive']}_bytes")(row["threads"], row["key_bytes"], row["algorithm"])

    assert table
    assert [row for row in table if predicted(row) != row["bytes"]] == []


def test_occupancy_equals_every_recorded_count(shared):
    table = rows(shared / "resources" / "occupancy.csv")
    counts = [row.pop("blocks_per_sm") for row in table]

    assert table
    assert [resources.blocks_per_sm(**row) for row in table] == counts


def test_the_newest_architecture_holds_fewer_blocks():
    assert [resources.blocks_per_sm("10.7", threads, 16, 0) for threads in (32, 256)] == [16, 4]


def random_storage(rng):
    """Yield (C++ type, predicted bytes) for one random block: each primitive, then all in a struct and a union."""
    threads = rng.choice([rng.randint(1, 70), rng.randint(1, 1024), 32 * rng.randint(1, 32)])
    items = rng.choice([rng.randint(1, 40), 2 ** rng.randint(0, 5)])
    key, scanned, reduced = rng.choices(list(TYPES), k=3)
    value, bits = rng.choice([0, 0, 0, 3, 12, 40, *TYPES]), rng.randint(1, rng.choice([3, 12]))
    scan, reduce = rng.choice(SCANS), rng.choice(REDUCTIONS)
    value_type = TYPES.get(value, f"Bytes<{value}>") if value else "cub::NullType"
    members = [
        (
            f"cub::BlockRadixSort<{TYPES[key]}, {threads}, {items}, {value_type}, {bits}>::TempStorage",
            resources.radix_sort_bytes(threads, items, key, value, bits),
            resources.Argsort(1, key_bytes=key, index_bytes=value, radix_bits=bits),
        ),
        (
            f"cub::BlockScan<{TYPES[scanned]}, {threads}, cub::BLOCK_SCAN_{scan.upper()}>::TempStorage",
            resources.scan_bytes(threads, scanned, scan),
            resources.Scan(1, item_bytes=scanned, algorithm=scan),
        ),
        (
            f"cub::BlockReduce<{TYPES[reduced]}, {threads}, cub::BLOCK_REDUCE_{reduce.upper()}>::TempStorage",
            resources.reduce_bytes(threads, reduced, reduce),
            resources.Reduce(1, item_bytes=reduced, algorithm=reduce),
        ),
    ]
    rng.shuffle(members)
    types, sizes, operations = zip(*members, strict=True)
    yield from zip(types, sizes, strict=True)
    whole = resources.footprint(operations, threads, items)
    yield f"Separate<{', '.join(types)}>", whole.separate_bytes
    yield f"Reused<{', '.join(types)}>", whole.reused_bytes


@pytest.mark.long
def test_storage_equals_the_compilers_for_random_arguments():
    toolchain = pytest.importorskip("nvidia_tools")
    rng = random.Random(FUZZ)
    for _ in range(FUZZ):
        cases = [case for _ in range(40) for case in random_storage(rng)]
        source = """
            #include <cub/block/block_radix_sort.cuh>
            #include <cub/block/block_reduce.cuh>
            #include <cub/block/block_scan.cuh>
            template <int N> struct Bytes { char bytes[N]; };
            template <class A, class B, class C> struct Separate { A a; B b; C c; };
            template <class A, class B, class C> union Reused { A a; B b; C c; };
        """
        ptx = toolchain.to_ptx(source + f"__device__ int sizes[] = {{{', '.join(f'sizeof({t})' for t, _ in cases)}}};")

        assert list(zip([t for t, _ in cases], toolchain.ints(ptx, "sizes"), strict=True)) == cases


OCCUPANCY = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp device;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.warpSize = 32, device.numSms = 1, device.sharedMemPerBlock = 49152;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.numBlockBarriers = 1;
    int threads;
    size_t shared;
    while (scanf("%d.%d %d %zu %zu %zu %d %d %zu", &device.computeMajor, &device.computeMinor,
                 &device.maxThreadsPerMultiprocessor, &device.sharedMemPerMultiprocessor,
                 &device.sharedMemPerBlockOptin, &device.reservedSharedMemPerBlock,
                 &threads, &kernel.numRegs, &shared) == 9) {
        cudaOccResult result;
        kernel.maxDynamicSharedSizeBytes = device.sharedMemPerBlockOptin;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared)) return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


def test_occupancy_equals_nvidias_calculator_for_random_arguments(nvcc, tmp_path):
    (tmp_path / "occupancy.cpp").write_text(OCCUPANCY)
    subprocess.run([nvcc, "--cudart=none", "occupancy.cpp", "-o", "occupancy"], cwd=tmp_path, check=True)
    rng = random.Random(FUZZ)
    cases, lines = [], []
    for cc in CAPABILITIES * 500 * FUZZ:
        device = resources.limits(cc)
        most = device.shared_bytes_per_block
        shared_bytes = rng.choice([0, rng.randint(0, 9000), rng.randint(0, most), most + rng.randint(-1, 1)])
        case = rng.randint(1, rng.choice([128, 1100])), rng.randint(0, rng.choice([64, 270])), shared_bytes
        sizes = device.threads_per_sm, device.shared_bytes_per_sm, most, device.reserved_shared_bytes
        cases.append((cc, *case))
        lines.append(" ".join(map(str, (cc, *sizes, *case))))

    run = subprocess.run(tmp_path / "occupancy", input="\n".join(lines), text=True, capture_output=True, check=True)

    counts = zip(cases, map(int, run.stdout.split()), strict=True)
    assert [(case, count) for case, count in counts if resources.blocks_per_sm(*case) != count] == []


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (resources.radix_sort_bytes, (0, 4, 4), "threads must be a whole number from 1 to 1,024, not 0"),
        (resources.radix_sort_bytes, (1025, 4, 4), "threads"),
        (resources.radix_sort_bytes, (128, 2.5, 4), "items"),
        (resources.radix_sort_bytes, (128, True, 4), "items"),
        (resources.radix_sort_bytes, (128, 4, 32), "key_bytes must be the size of one element in bytes"),
        (resources.radix_sort_bytes, (128, 4, 4, -1), "value_bytes"),
        (resources.radix_sort_bytes, (128, 4, 4, 0, 0), "radix_bits"),
        (resources.radix_sort_bytes, (128, 4, 4, 0, 10**9), "radix_bits"),
        (resources.scan_bytes, (128, 4, "warp_scan"), "Did you mean warp_scans"),
        (resources.scan_bytes, (128, 4.0, "raking"), "item_bytes"),
        (resources.reduce_bytes, (128, 4, None), "not a reduce algorithm"),
        (resources.reduce_bytes, ("128", 4, "raking"), "threads"),
        (resources.blocks_per_sm, ("sm_90", 128, 32, 0), "The choices are: 7.0, 7.2, 7.5"),
        (resources.blocks_per_sm, (9.0, 128, 32, 0), "must be text"),
        (resources.blocks_per_sm, ("9.0", 0, 32, 0), "threads"),
        (resources.blocks_per_sm, ("9.0", 128, -1, 0), "registers"),
        (resources.blocks_per_sm, ("9.0", 128, 32, -1), "shared_bytes"),
    ],
)
def test_invalid_arguments_are_refused_by_name(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


def test_narrow_numpy_integers_do_not_overflow():
    assert resources.radix_sort_bytes(*np.uint8([128, 16, 4, 8, 4])) == 16_896


def test_resources_load_without_numpy():
    code = "import sys, truetune.resources; sys.exit('numpy' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(resources.__file__).parents[2])}

    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
