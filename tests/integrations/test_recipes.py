"""Cases are made in the worker that measures, and large arrays stay where they are made."""

import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pytest
from jobs import first_is_default, statuses, written

import truetune as tt
from truetune.core.memory import LARGE

ROWS = LARGE // 4 // 64 + 3  # of 64 float32 values, in an array that counts as large


def noted(path, value):
    with open(path, "a") as file:
        print(value, file=file)


def notes(path):
    return path.read_text().splitlines()


def test_arguments_and_the_reference_run_in_the_worker_that_measures(tmp_path):
    def arguments():
        noted(tmp_path / "made", os.getpid())
        return {"x": np.random.default_rng(0).random(100)}

    def reference(x):
        noted(tmp_path / "made", os.getpid())
        return 2 * x

    def double(x):
        noted(tmp_path / "called", os.getpid())
        return x + x

    result = tt.tune(tt.Job(tt.Function(double), arguments=arguments, reference=reference))

    assert result.verified == "reference"
    assert notes(tmp_path / "made") == [notes(tmp_path / "called")[0]] * 2 != [str(os.getpid())] * 2


def test_arguments_that_are_a_method_of_the_users_class_run_in_a_worker_too(tmp_path):
    @dataclass(frozen=True)
    class Layer:
        width: int = 100

        def arguments(self):
            noted(tmp_path / "made", os.getpid())
            return {"x": np.arange(self.width, dtype=float)}

    assert tt.tune(tt.Job(tt.Function(lambda x: x + x), arguments=Layer().arguments)).best is not None
    assert str(os.getpid()) not in notes(tmp_path / "made")


@pytest.mark.parametrize("size", [100, 2 * LARGE // 8], ids=["small", "large"])
@pytest.mark.parametrize("generator", ["new", "global"])
def test_every_worker_sees_the_same_unseeded_inputs(tmp_path, size, generator):
    def arguments():
        draw = np.random.default_rng().integers if generator == "new" else np.random.randint
        counts = np.zeros(size, np.int64)
        counts[:10] = np.sort(draw(1, 2**40, 10))
        return {"x": np.linspace(1, 2, 50), "counts": counts}

    def scale(x, counts, CRASH):
        noted(tmp_path / "seen", f"{os.getpid()} {counts[0]}")
        return os.abort() if CRASH else x * counts[0]

    result = tt.tune(tt.Job(tt.Function(scale), first_is_default({"CRASH": [0, 1]}), arguments=arguments))

    workers, values = map(set, zip(*map(str.split, notes(tmp_path / "seen")), strict=True))
    assert (statuses(result, "CRASH"), len(workers) > 1, len(values)) == ({0: "ok", 1: "crashed"}, True, 1)


def test_a_seed_in_the_calling_program_makes_the_cases_repeat(tmp_path):
    job = tt.Job(tt.Function(lambda x: 2 * x), arguments=lambda: {"x": np.random.random(100)})

    def measured(seed):
        np.random.seed(seed)
        return tt.tune(job, db=tmp_path / "t.db").measured

    assert [measured(1), measured(1), measured(2)] == [1, 0, 1]


def test_arguments_that_kill_their_worker_are_bad_input():
    with pytest.raises(tt.InputError, match=r"arguments or reference ended the worker .*SIGABRT"):
        tt.compare(lambda x: x, lambda x: x, arguments=lambda: os.abort())


def test_arguments_that_cannot_be_sent_are_made_in_the_calling_program():
    rows = (np.full(50, number) + np.arange(50.0) for number in range(10))  # a generator cannot be pickled

    result = tt.compare(lambda x: 2 * x, lambda x: x + x, arguments=lambda: {"x": next(rows)})

    assert (result.verified, result.trials[1].status) == ("reference", "ok")


def test_arguments_see_what_the_calling_program_has_set_in_its_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(written(tmp_path / "sizes_of_a_test.py", "LENGTH = 10").parent)
    import sizes_of_a_test as sizes

    sizes.LENGTH = 77

    result = tt.compare(lambda x: x + 1, lambda x: x + 2, arguments=lambda: {"x": np.arange(sizes.LENGTH)})

    assert "77 of 77 elements" in result.trials[1].detail


@pytest.mark.gpu
def test_arguments_make_their_tensors_on_the_callers_default_device():
    torch = pytest.importorskip("torch")

    with torch.device("cuda"):
        result = tt.compare(lambda x: x * x.is_cuda, lambda x: x + 0, arguments=lambda: {"x": torch.randn(100)})

    assert result.trials[1].status == "ok"


def test_views_that_arguments_finds_in_the_calling_program_still_share_memory():
    whole = np.random.default_rng(0).random(100)
    front, back = whole[:60], whole[40:]

    def old(front, back):
        front *= 2
        return back.copy()

    def new(front, back):
        before = back.copy()
        front *= 2
        return before

    assert tt.compare(old, new, arguments=lambda: {"front": front, "back": back}).verdict == "wrong"


@pytest.fixture(params=["numpy", pytest.param("cuda", marks=pytest.mark.gpu)])
def normal(request):
    """Makes arrays in a worker. On a GPU, it also bars copies of much data to the host."""
    if request.param == "numpy":
        return lambda *shape, seed=0: np.random.default_rng(seed).standard_normal(shape, np.float32)
    torch = pytest.importorskip("torch")

    def normal(*shape, seed=0):
        from truetune.devices.cuda import memory

        def download(self, region, download=memory.CudaMemory.download):
            assert region.size < 1 << 20, "an array was copied to the host"
            return download(self, region)

        memory.CudaMemory.download, memory.read_foreign = download, None
        return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))

    return normal


def leave_room(size):
    """Have this process find that so many bytes are free."""
    from truetune.devices.cuda.memory import CudaMemory
    from truetune.devices.host.memory import HostMemory

    HostMemory.room = CudaMemory.room = lambda self: size


@pytest.fixture(params=[None, LARGE], ids=["room", "no room"])
def cache_arguments(request, normal):
    room, leave = request.param, leave_room

    def arguments():
        if room:
            leave(room)
        return {"cache": normal(2 * ROWS, 64), "row": normal(64, seed=1)}

    arguments.room = room
    return arguments


def test_a_config_that_writes_to_a_large_input_fails_alone(cache_arguments):
    def look_up(cache, row, V):
        if V == 1:
            cache[77] = 0
        elif V == 2:
            cache[:] = 0
        return cache[1000] * row

    space = first_is_default({"V": [0, 1, 2, 3]})
    result = tt.tune(tt.Job(tt.Function(look_up), space, arguments=cache_arguments))

    assert statuses(result, "V") == {0: "ok", 1: "modified_input", 2: "modified_input", 3: "ok"}
    assert any("A copy of cache does not fit" in each for each in result.warnings) == bool(cache_arguments.room)


@pytest.mark.parametrize(
    "referenced", [False, pytest.param(True, marks=pytest.mark.long)], ids=["baseline", "reference"]
)
def test_the_few_writes_to_a_large_cache_are_compared(cache_arguments, referenced):
    def append(cache, row, V=0):
        cache[5000 + (V == 1)] += row * (1.1 if V == 2 else 1)
        if V == 3:
            cache[90_000, 3] = 0
        return cache[1000] * row

    reference = (lambda cache, row: append(cache, row)) if referenced else None
    space = first_is_default({"V": [0, 1, 2, 3, 4]})
    result = tt.tune(tt.Job(tt.Function(append), space, arguments=cache_arguments, reference=reference))

    assert statuses(result, "V") == {0: "ok", 1: "wrong", 2: "wrong", 3: "wrong", 4: "ok"}
    assert "starting at cache[90000, 3]" in next(each.detail for each in result.trials if each.config["V"] == 3)


def test_a_large_array_that_is_all_updated_is_compared_whole(normal):
    def old(x):
        x *= 2

    def new(x):
        x[:-1] *= 2

    result = tt.compare(old, new, arguments=lambda: {"x": normal(ROWS, 64)})

    assert f"64 of {64 * ROWS:,} elements of x differ" in result.trials[1].detail


def test_a_rewrite_that_is_right_only_for_the_signs_of_a_large_input_is_wrong(normal):
    result = tt.compare(lambda x: abs(x[::999]), lambda x: x[::999] + 0, arguments=lambda: {"x": abs(normal(ROWS, 64))})

    assert "both positive and negative inputs" in result.trials[1].detail


def test_arguments_may_fill_one_large_array_again_for_each_workload(normal):
    held = []

    def arguments(k):
        held[:] = held or [normal(ROWS, 64)]
        held[0][:] = normal(ROWS, 64, seed=k)
        return {"x": held[0]}

    job = tt.Job(
        tt.Function(lambda x, V: 2 * x[:9]),
        first_is_default({"V": [0, 1]}),
        workloads={"k": [1, 2]},
        arguments=arguments,
        reference=lambda x: 2 * x[:9],
    )

    assert statuses(tt.tune(job), "V") == {0: "ok", 1: "ok"}


@pytest.mark.parametrize("rows", [50, 2 * ROWS], ids=["small", "large"])
def test_strided_halves_of_one_cache_are_judged_by_a_reference_in_a_wider_type(normal, rows):
    def arguments():
        both = normal(rows, 2, 32)
        return {"keys": both[:, 0], "values": both[:, 1], "y": tt.Out(normal(32, 40).T)}

    def step(keys, values, y, V):
        keys[7] += values[7 + V]
        y[:] = keys[:40] * values[:40]

    def reference(keys, values):
        keys[7] += values[7]
        wide = keys[:40].double() if hasattr(keys, "double") else keys[:40].astype(float)
        return {"y": wide * values[:40]}

    result = tt.tune(
        tt.Job(tt.Function(step), first_is_default({"V": [0, 1]}), arguments=arguments, reference=reference)
    )

    assert (statuses(result, "V"), result.verified) == ({0: "ok", 1: "wrong"}, "reference")


def test_the_reference_settles_a_disagreement_on_changed_large_inputs(normal):
    def rectified(x, V):
        return x[::999] + 0 if V == 0 else abs(x[::999])

    job = tt.Job(
        tt.Function(rectified),
        first_is_default({"V": [0, 1]}),
        arguments=lambda: {"x": abs(normal(ROWS, 64))},
        reference=lambda x: abs(x[::999]),
    )

    assert tt.tune(job).best == {"V": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_a_cuda_kernel_runs_on_arrays_that_its_setup_repacks_on_the_gpu(tmp_path, library):
    pytest.importorskip(library)
    source = """
        extern "C" __global__ void scale(float *y, const float *x, const float *flipped, int n) {
          int i = blockIdx.x * 256 + threadIdx.x;
          if (i < n) y[i] = x[i] * flipped[V == 1 ? i : n - 1 - i];
        }
        """
    n = 64 * ROWS

    def arguments():
        module = import_module("jax.numpy" if library == "jax" else library)
        x = module.linspace(1, 2, n, dtype=module.float32, **({"device": "cuda"} if library == "torch" else {}))
        return {"y": tt.Out(x + 0), "x": x, "flipped": None, "n": np.int32(n)}

    def setup(x):
        assert x.__dlpack_device__()[0] == 2
        return {"flipped": x.flip(0) if library == "torch" else x[::-1] + 0}

    kernel = tt.CudaKernel(written(tmp_path / "scale.cu", source), "scale", grid=n // 256 + 1, block=256, setup=setup)
    result = tt.tune(tt.Job(kernel, first_is_default({"V": [0, 1]}), arguments=arguments, reference=lambda x: x * x))

    assert (statuses(result, "V"), result.verified) == ({0: "ok", 1: "wrong"}, "reference")


LENDS_TO_JAX = """
from truetune.cases.libraries import lend_once_written
from truetune.cases.on_gpu import gpu_memory
from truetune.core.arguments import Layout, Origin

memory = gpu_memory(0)
small, large = memory.allocate(256), memory.allocate(1 << 28)
for value in 1, 2, 3:  # the first turn compiles, and so is too slow to show a race
    for _ in range(200):
        memory.fill(large, 0)
    memory.fill(small, value)
    print(int(lend_once_written(small, Layout("uint8", 1, (256,), (1,)), Origin("jax", True), 0).max()))
"""


@pytest.mark.gpu
def test_jax_sees_the_writes_that_were_queued_before_an_array_was_lent(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    assert subprocess.check_output([sys.executable, "-c", LENDS_TO_JAX], text=True).split() == ["1", "2", "3"]
