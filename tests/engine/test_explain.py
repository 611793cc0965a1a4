"""`explain`: each side's launches, and the distance to the device's limit."""

import json

import numpy as np
import pytest
from jobs import KERNELS, cli, doubling_job, written

import truetune as tt
from truetune.core.backend import Device
from truetune.core.explanation import findings
from truetune.core.timer import Launch
from truetune.engine.explain import kernels_of

HOPPER = Device("H200", "9.0")
N = 1 << 18
LIMITS = {"bound": "memory", "share": 0.2, "partly_read": [], "rate": None, "multiprocessors": 132}


def roofline_of(function, **arguments):
    result = tt.tune(tt.Job(tt.Function(function), arguments=arguments), explain=True)
    return result.roofline[""], result.explanation[""]


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_the_least_bytes_are_each_input_and_each_output_once():
    roofline, said = roofline_of(lambda x, y: np.sqrt(np.abs(x * y + x)), x=floats(N), y=floats(N))

    assert (roofline["bytes"], roofline["bound"]) == (3 * 4 * N, "memory")
    assert roofline["share"] == pytest.approx(roofline["bytes"] / roofline["bandwidth"] / roofline["time"])
    assert "of the memory's bandwidth, at most" in said[-1]


def test_an_update_in_place_that_is_also_returned_counts_one_read_and_one_write():
    def halve(x):
        x *= 0.5
        return x

    assert roofline_of(halve, x=floats(N))[0]["bytes"] == pytest.approx(2 * 4 * N, rel=1e-3)


def test_an_argument_that_is_only_overwritten_is_not_counted_as_read():
    def double(x, out):
        np.multiply(x, 2, out=out)

    assert roofline_of(double, x=floats(N), out=floats(N) + 5)[0]["bytes"] == 2 * 4 * N


@pytest.mark.parametrize("rows", [2, 128])
def test_an_op_that_reads_part_of_a_pool_is_given_no_share(rows):
    roofline, said = roofline_of(lambda pool, ids: pool[ids].sum(0), pool=floats(256, 1024), ids=np.arange(rows))

    assert (roofline["share"], roofline["bytes"], roofline["partly_read"]) == (None, None, ["pool"])
    assert "only part of pool" in said[-1]


def test_a_stored_pick_is_explained_when_asked_and_not_otherwise(tmp_path):
    job, db = doubling_job(tt.CKernel(KERNELS / "wait.c", "twice"), {"MICROS": [20]}), tmp_path / "t.db"

    plain, explained, again = (tt.tune(job, db=db, explain=asked) for asked in (False, True, False))

    assert explained.roofline[""]["bytes"] == 2 * 4 * 1024 and explained.measured == 0
    assert plain.roofline == again.roofline == {} and plain.timer == "clock"


def test_compare_explains_the_new_side_even_if_it_is_slower(tmp_path):
    source = """
        import numpy as np
        operations = 2e6
        def arguments(seed): return {"x": np.random.default_rng(seed).random(1 << 16)}
        def old(x): return 2 * x
        def new(x): return [2 * x for _ in range(30)][0]
    """
    written(tmp_path / "f.py", source)

    result = json.loads(cli("compare", "f.py:old", "f.py:new", "--explain", "--json", cwd=tmp_path).stdout)

    roofline = result["roofline"][""]
    assert (roofline["time"], roofline["operations"]) == (result["times"][""], 2e6)
    assert "is left" in result["explanation"][""][-1]


@pytest.mark.parametrize("operations", [-1, "many", lambda: None])
def test_operations_must_be_a_number(operations):
    with pytest.raises(tt.InputError, match="operations must be a number"):
        tt.Job(tt.Function(lambda x: x), arguments={"x": floats(4)}, operations=operations)


def launch(start, micros, name="k", grid=1024, block=256, registers=32, shared=0, local=0):
    return Launch(name, start * 1000, (start + micros) * 1000, (grid, 1, 1), (block, 1, 1), registers, shared, local)


def test_launches_are_summed_by_kernel_and_overlap_is_no_gap():
    first, second = kernels_of([launch(5, 10), launch(7, 2, "b", registers=128), launch(18, 10)], "", HOPPER)

    assert (first["count"], first["time"], first["gaps"]) == (2, pytest.approx(20e-6), pytest.approx(3e-6))
    assert (first["occupancy"], second["occupancy"], second["gaps"]) == (1.0, 0.25, 0.0)


@pytest.mark.parametrize(
    ("launches", "share", "expected"),
    [
        ([launch(0, 100, local=24_160)], 0.01, "k spills 24.2 KB a thread."),
        ([launch(0, 100, grid=12)], 0.1, "k has 12 blocks for 132 multiprocessors."),
        ([launch(0, 2), launch(6, 2)], 0.1, "The device stands idle for 4 µs of 8 µs, between 2 launches."),
        ([launch(0, 100, registers=255)], 0.1, "k can fill 12% of a multiprocessor"),
        ([launch(0, 100, grid=12)], 0.91, "At 91% of the memory's bandwidth, at most 1.1 times is left."),
        ([launch(0, 1, "tiny", grid=1, local=999), launch(1, 99)], 0.1, "k takes 99% of the time"),
    ],
)
def test_the_first_sentence_says_what_stands_out(launches, share, expected):
    assert findings(kernels_of(launches, "", HOPPER), LIMITS | {"share": share})[0].startswith(expected)


@pytest.mark.gpu
def test_a_products_launches_and_limit_are_found_in_cublas():
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(2))

    result = tt.compare(lambda a, b: (a @ b) * 2, lambda a, b: a @ (b + b), arguments={"a": a, "b": b}, explain=True)

    roofline, product = result.roofline[""], max(result.kernels["pick"], key=lambda each: each["time"])
    assert (roofline["bound"], roofline["bytes"], roofline["operations"]) == ("compute", 6 * 4096**2, 2 * 4096**3)
    assert 0 < roofline["share"] <= 1 and sum(each["count"] for each in result.kernels["baseline"]) >= 2
    assert product["registers"] > 32 and product["spills"] is not None and 0 < product["occupancy"] <= 1


@pytest.mark.gpu
def test_a_short_cuda_kernel_is_timed_finely_and_its_spills_are_named(tmp_path):
    source = """
        __global__ void twice(float *y, const float *x, int n) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          volatile float kept[500];
          kept[n % 500] = x[i];
          y[i] = 2 * kept[n % 500] + 0 * TAG;
        }
    """
    kernel = tt.CudaKernel(written(tmp_path / "k.cu", source), "twice", grid=4, block=256)

    result = tt.tune(doubling_job(kernel, {"TAG": [0]}), explain=True)

    (launched,) = result.kernels["pick"]
    assert (launched["name"], launched["grid"], launched["spills"]) == ("twice", [4, 1, 1], pytest.approx(2000, abs=16))
    assert result.timer in ("cupti", "averaged events") and "spills 2 KB a thread" in result.explanation[""][0]


@pytest.mark.gpu
def test_timing_goes_on_inside_torchs_profiler_and_leaves_it_its_records():
    torch = pytest.importorskip("torch")
    from truetune.integrations.inductor.racing import milliseconds
    from truetune.integrations.launches import Launches

    x = torch.zeros(1 << 22, device="cuda")
    launches = Launches(x.device, {"small": lambda: x[:1024].cos_(), "large": lambda: x.cos_()})
    x.cos_()
    before = milliseconds(launches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        during = milliseconds(launches)
        x.sin_()
        torch.cuda.synchronize()
    after = milliseconds(launches)

    assert any("sin" in each.name for each in profile.events())
    for times in (during, after):
        assert times == pytest.approx(before, rel=0.25, abs=1.5e-3)
