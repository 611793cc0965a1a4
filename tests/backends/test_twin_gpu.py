"""Deadline twins on a device. Run with -s to see the stop times and the twins' overhead."""

import ctypes
from pathlib import Path

import numpy as np
import nvidia_tools
import pytest

from truetune.backends.cuda.twin import DEADLINE_SYMBOL, instrument

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu

LIMIT_MS, THREADS, SLOTS = 5, 256, 1025

# Kernel, blocks and n. On a large GPU each takes well under a second if nothing stops it.
RUNAWAYS = [
    ("tight", 1024, 10_000_000),
    ("tight", 250_000, 50_000),
    ("no_loop", 250_000, 500_000),
    ("not_unrolled", 1024, 3_000_000),
    ("barriers", 1024, 1_000_000),
    ("barriers", 1, 3_000_000),
    ("shuffles", 1024, 2_000_000),
    ("spin", 64, 500_000),
    ("long_turns", 64, 400),
    ("shared_index", 64, 50_000_000),
    ("shuffled_index", 64, 50_000_000),
    ("called", 1024, 10_000_000),
    ("recursive", 1, 10),
    ("assembly", 1024, 3_000_000),
]


def ok(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if len(values) == 1 else values


@pytest.fixture(scope="module")
def ptx():
    """The kernels' PTX, with a context current. Any device can assemble it."""
    try:
        ok(driver.cuInit(0))
    except (AssertionError, RuntimeError, OSError):
        pytest.skip("needs an NVIDIA GPU")
    device = ok(driver.cuDeviceGet(0))
    ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(device))))
    yield nvidia_tools.to_ptx((Path(__file__).parents[1] / "runaways.cu").read_text(), arch="75")
    ok(driver.cuCtxPopCurrent())
    ok(driver.cuDevicePrimaryCtxRelease(device))


class Loaded:
    def __init__(self, ptx, name):
        self.module = ok(driver.cuModuleLoadData(ptx.encode() + b"\0"))
        self.function = ok(driver.cuModuleGetFunction(self.module, name.encode()))
        self.out = ok(driver.cuMemAlloc(4 * SLOTS))
        self.events = [ok(driver.cuEventCreate(0)) for _ in range(2)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for event in self.events:
            driver.cuEventDestroy(event)
        driver.cuMemFree(self.out)
        driver.cuModuleUnload(self.module)

    def launch(self, blocks, n):
        """Return the milliseconds taken and the output."""
        arguments = (int(self.out), n), (ctypes.c_void_p, ctypes.c_int)
        ok(driver.cuMemsetD32(self.out, 0, SLOTS))
        ok(driver.cuEventRecord(self.events[0], 0))
        ok(driver.cuLaunchKernel(self.function, blocks, 1, 1, THREADS, 1, 1, 0, 0, arguments, 0))
        ok(driver.cuEventRecord(self.events[1], 0))
        ok(driver.cuEventSynchronize(self.events[1]))
        out = np.empty(SLOTS, np.float32)
        ok(driver.cuMemcpyDtoH(out.ctypes.data, self.out, out.nbytes))
        return ok(driver.cuEventElapsedTime(*self.events)), out

    def launch_within(self, limit_ms, blocks, n):
        """Return the milliseconds taken, the output, and whether the twin stopped itself."""
        address, _ = ok(driver.cuModuleGetGlobal(self.module, DEADLINE_SYMBOL.encode()))
        words = np.array([limit_ms * 10**6, 0, 0], np.uint64)
        ok(driver.cuMemcpyHtoD(address, words.ctypes.data, words.nbytes))
        took_ms, out = self.launch(blocks, n)
        ok(driver.cuMemcpyDtoH(words.ctypes.data, address, words.nbytes))
        return took_ms, out, bool(words[2])


@pytest.mark.parametrize(("name", "blocks", "n"), RUNAWAYS)
def test_a_twin_stops_when_late_and_matches_the_original_when_not(ptx, name, blocks, n):
    with Loaded(ptx, name) as original, Loaded(instrument(ptx, name, THREADS), name) as twin:
        original.launch(1, 1)
        twin.launch_within(60_000, 1, 1)
        original_ms, expected = original.launch(blocks, n)
        stop_ms, partial, stopped = twin.launch_within(LIMIT_MS, blocks, n)
        twin_ms, out, stopped_in_time = twin.launch_within(60_000, blocks, n)
    print(
        f"\n{name}, {blocks:,} blocks: {original_ms:.1f} ms; its twin takes {twin_ms / original_ms:.2f} times that, "
        f"and stops at {stop_ms:.2f} ms with a limit of {LIMIT_MS}"
    )

    assert (stopped, stopped_in_time) == (True, False)
    assert 0.95 * LIMIT_MS < stop_ms < twin_ms
    assert partial[0] == 0, "threads went on with a value that nobody wrote"
    assert expected.any()
    np.testing.assert_array_equal(out, expected)
