"""Kernels whose memory is hard to copy: tables of pointers, bare addresses, large pools, and too little room."""

import gc
import traceback
import weakref

import pytest
import triton_kernels as kernels
from jobs import statuses
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, timed, tl, torch, triton, tuned

import truetune as tt
from truetune.devices.torch import memory as torch_memory
from truetune.measure.runner import DeviceRunner
from truetune.verify.buffer import Buffer

gpu = pytest.mark.gpu
pytestmark = pytest.mark.usefixtures("kernel_db")


def table(*tensors):
    return torch.tensor([each.data_ptr() for each in tensors], device=DEVICE)


def test_tables_of_pointers_are_followed_so_a_wrong_config_is_found_and_the_fastest_right_one_runs():
    kernel = tt.autotune(key=[], **timed({128: 3, 256: 2, 64: 1}))(kernels.grouped_copy)
    xs, both = [rand(256), 2 * rand(256)], torch.zeros(2, 256, device=DEVICE)

    with pytest.warns(tt.TuningWarning, match="(?s)1 wrong.*BLOCK=64"):
        kernel[lambda meta: (256 // meta["BLOCK"], 2)](table(*both), table(*xs), 256)

    assert torch.equal(both, torch.stack(xs))
    assert (kernel.best_config.kwargs, kernel.result.verified) == ({"BLOCK": 256}, "agreement")


def test_an_update_through_a_table_has_the_effect_of_one_launch():
    kernel, x = tuned(kernels.through_table, 512, 1024), rand(N)

    kernel[blocks_of(N)](table(x), N)

    assert torch.equal(x, rand(N) + 1) and kernel.result.verified == "agreement"


def test_a_kernel_that_writes_to_a_bare_address_runs_its_first_config():
    kernel, x = tt.autotune(key=[], **timed({256: 3, 512: 1, 1024: 2}))(kernels.at_address), rand(N)

    with pytest.warns(tt.TuningWarning, match="runs its first config.*strict=False") as said:
        for n in (N, N // 2):
            kernel[blocks_of(n)](x.data_ptr(), n)

    assert (kernel.best_config.kwargs, len(said)) == ({"BLOCK": 256}, 1)
    assert torch.equal(x[N // 2 :], rand(N)[N // 2 :] + 1)


def test_if_not_strict_a_bare_address_is_tuned_by_time_with_the_effect_of_one_launch():
    for measured in (3, 0):
        kernel, x = tt.autotune(key=[], strict=False, **timed({256: 3, 512: 1, 1024: 2}))(kernels.at_address), rand(N)

        with pytest.warns(tt.TuningWarning, match="by time alone, so its pick is unverified"):
            kernel[blocks_of(N)](x.data_ptr(), N)

        assert torch.equal(x, rand(N) + 1) and kernel.best_config.kwargs == {"BLOCK": 512}
        assert (kernel.result.verified, kernel.result.measured) == ("none", measured)


def refuse(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("earlier", [[], [N]], ids=["first call", "later call"])
def test_a_stored_pick_with_no_room_for_its_check_waits_until_there_is_room(monkeypatch, earlier):
    def call(kernel, n):
        return added(kernel, n, grid=lambda meta: (n // meta["BLOCK"],))

    first, kernel = (tt.autotune(key=[], **timed({128: 3, 256: 2, 512: 1}))(kernels.add) for _ in range(2))
    assert call(first, N) and all(call(kernel, n) for n in earlier)

    with monkeypatch.context() as patch, pytest.warns(tt.TuningWarning, match="first config.*too little free memory"):
        patch.setattr("truetune.backends.triton.live.LiveRunner", refuse)
        assert call(kernel, 768) and kernel.best_config.kwargs == {"BLOCK": 128}

    with pytest.warns(tt.TuningWarning, match="BLOCK=512"):
        assert call(kernel, 768)


def test_if_not_strict_too_little_memory_gives_a_pick_by_time_and_a_later_call_checks_it(monkeypatch):
    kernel = tt.autotune(key=[], strict=False, **timed({256: 3, 512: 1, 1024: 2}))(kernels.add)
    with monkeypatch.context() as patch, pytest.warns(tt.TuningWarning, match="unverified.*too little free memory"):
        patch.setattr("truetune.backends.triton.live.LiveRunner", refuse)
        assert added(kernel)

    assert (kernel.best_config.kwargs, kernel.result.verified) == ({"BLOCK": 512}, "none")
    assert added(kernel) and kernel.result.verified == "agreement"


@pytest.fixture
def large_from_a_mebibyte(monkeypatch):
    for module in ("buffer", "arrays"):
        monkeypatch.setattr(f"truetune.verify.{module}.LARGE", 1 << 20)


@pytest.fixture
def no_room_for_the_pool(large_from_a_mebibyte, monkeypatch):
    def allocate(size, device):
        return refuse() if size >= 4 << 20 else usual(size, device)

    usual = torch_memory.allocate
    monkeypatch.setattr(torch_memory, "allocate", allocate)
    monkeypatch.setattr(torch_memory.TorchMemory, "room", lambda self: 1 << 20)


@triton.jit
def gather_rows(out, pool, rows, WRONG: tl.constexpr):
    i = tl.arange(0, 1024)
    row = tl.load(pool + tl.load(rows + tl.program_id(0)) * 1024 + i)
    tl.store(out + tl.program_id(0) * 1024 + i, row + (WRONG == 1))


def gathered(kernel, pool):
    rows, out = torch.tensor([1, 900], device=DEVICE), torch.empty(2, 1024, device=DEVICE)
    kernel[(2,)](out, pool, rows)
    return torch.equal(out, pool[rows])


on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="pretends that the host's memory is short")


@on_cpu
@pytest.mark.parametrize("how", ["agreement", "reference", "hook", "background"])
def test_a_pool_that_is_only_read_needs_no_copy(no_room_for_the_pool, how):
    listed = configs("WRONG", 0, 1, 2, pre_hook=(lambda named: named["out"].zero_()) if how == "hook" else None)
    reference = (lambda pool, rows: pool[rows]) if how == "reference" else None
    kernel = tt.autotune(listed, [], reference=reference, background=how == "background")(gather_rows)

    with pytest.warns(tt.TuningWarning) as said:
        assert gathered(kernel, pool := rand(1024, 1024))

    assert statuses(kernel.result, "WRONG") == {0: "ok", 1: "wrong", 2: "ok"} and torch.equal(pool, rand(1024, 1024))
    assert kernel.result.verified == ("reference" if reference else "agreement") and len(said) == 1


@on_cpu
def test_a_hook_that_writes_a_small_input_does_not_call_for_a_copy_of_the_pool(no_room_for_the_pool):
    def first_row(named):
        named["rows"][0] = 5

    kernel = tt.autotune(configs("WRONG", 0, 2, pre_hook=first_row), [])(gather_rows)

    assert gathered(kernel, rand(1024, 1024)) and kernel.result.verified == "agreement"


@on_cpu
@pytest.mark.parametrize("writer", ["reference", "hook", "kernel"])
def test_a_pool_with_no_room_for_its_copy_is_never_written_by_a_trial(no_room_for_the_pool, writer):
    def bump(named, reset_only=False):
        reset_only or named["pool"].add_(1)

    options = {"reference": {"reference": lambda pool, rows: pool.add_(1)[rows]}, "hook": {"pre_hook": bump}}
    kernel = tt.autotune(configs("WRONG", 0, 3), [], **options.get(writer, {}))
    pool, right = rand(1024, 1024), rand(1024, 1024)

    with pytest.warns(tt.TuningWarning, match="first config.*too little free memory"):
        if writer == "kernel":
            kernel(kernels.bump_rows)[(1,)](pool, torch.tensor([7]))
            right[7] += 1
        else:
            assert gathered(kernel(gather_rows), pool)

    assert torch.equal(pool, right)


@on_cpu
def test_a_write_to_a_pool_that_is_read_in_place_is_an_error_that_names_it(no_room_for_the_pool):
    def stray(named, reset_only=False):
        if named["WRONG"] == 3:
            named["pool"].numpy()[5, 0] = 7  # behind torch's back, as a kernel's stray write would be

    with pytest.raises(tt.TuningError, match=r"WRONG=3.*pool.*program's own array"):
        gathered(tt.autotune(configs("WRONG", 0, 3), [], pre_hook=stray)(gather_rows), rand(1024, 1024))


@gpu
@pytest.mark.parametrize("how", ["agreement", "reference", "hook"])
def test_a_cache_of_four_fifths_of_the_gpu_is_verified_without_a_copy(how):
    torch.cuda.empty_cache()
    pool = torch.empty(int(0.8 * torch.cuda.mem_get_info()[0]) // 4096, 1024, device=DEVICE).normal_()
    listed = configs("WRONG", 0, 1, 2, pre_hook=(lambda named: named["out"].zero_()) if how == "hook" else None)
    kernel = tt.autotune(listed, [], reference=(lambda pool, rows: pool[rows]) if how == "reference" else None)

    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        assert gathered(kernel := kernel(gather_rows), pool)

    assert kernel.result.verified == ("reference" if how == "reference" else "agreement")
    del pool
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("fault", "deterministic"), [(1, False), (2, False), pytest.param(1, True, marks=gpu)])
def test_a_pool_is_checked_by_the_parts_that_any_config_changes(large_from_a_mebibyte, request, fault, deterministic):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False) if deterministic else None)
    deterministic and torch.use_deterministic_algorithms(True)
    kernel, pool = tt.autotune(configs("WRONG", 0, 3, fault), [])(kernels.bump_rows), rand(512, 1024)
    right = pool.clone()
    right[[1, 60]] += 1

    with pytest.warns(tt.TuningWarning, match="1 of 3 configs fail") as said:
        kernel[(2,)](pool, torch.tensor([1, 60], device=DEVICE))

    assert [wrong for wrong, status in statuses(kernel.result, "WRONG").items() if status == "ok"] == [0, 3]
    assert torch.equal(pool, right) and not any("gate" in str(each.message) for each in said)


def test_a_pool_stays_where_it_is_when_the_other_arrays_move(large_from_a_mebibyte, monkeypatch):
    usual = DeviceRunner.time
    monkeypatch.setattr(DeviceRunner, "time", lambda runner, *order: runner.relocate() or usual(runner, *order))
    kernel = tt.autotune(configs("WRONG", 0, 3), [])(kernels.bump_rows)

    kernel[(2,)](rand(512, 1024), torch.tensor([1, 60], device=DEVICE))

    assert statuses(kernel.result, "WRONG") == {0: "ok", 3: "ok"}


@on_cpu
def test_a_pool_is_copied_once_at_a_time_and_no_copy_waits_for_the_collector(large_from_a_mebibyte, monkeypatch):
    copies, counts, usual = weakref.WeakSet(), [], torch_memory.allocate

    def allocate(size, device):
        region = usual(size, device)
        if size >= pool.nbytes and "_trace" not in (each.name for each in traceback.extract_stack()):
            copies.add(region.owner.untyped_storage())  # only the interpreter needs to trace a launch
            counts.append(len(copies))
        return region

    monkeypatch.setattr(torch_memory, "allocate", allocate)
    kernel, pool = tt.autotune(configs("WRONG", 0, 3), [])(kernels.bump_rows), rand(512, 1024)
    gc.collect()
    gc.disable()
    try:
        kernel[(2,)](pool, torch.tensor([1, 60]))
        left = [each for each in gc.get_objects() if type(each) is Buffer]
        assert (max(counts), left, kernel.result.verified) == (1, [], "agreement")
    finally:
        gc.enable()


@gpu
def test_a_small_update_to_a_large_pool_costs_about_one_copy():
    kernel, pool = tt.autotune(configs("WRONG", 0, 3), [])(kernels.bump_rows), torch.ones(1 << 19, 1024, device=DEVICE)
    pool[:, ::2] = 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    kernel[(2,)](pool, torch.tensor([1, 60], device=DEVICE))

    assert torch.cuda.max_memory_allocated() - before < 1.2 * pool.nbytes
    assert pool[:64].sum().item() == 64 * 1536 + 2048 and kernel.result.verified == "agreement"


@triton.jit
def take_slots(slots, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(slots + tl.atomic_add(count + i * 0, 1), i)


@gpu
@pytest.mark.parametrize(("strict", "words"), [(None, "first config"), (False, "unverified")])
def test_an_output_that_varies_by_itself_cannot_be_checked_and_the_warning_names_scratch(strict, words):
    slots, count = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for size in (1 << 18, 1))
    kernel = tuned(take_slots, 32, 64, key=[], strict=strict)

    with pytest.warns(tt.TuningWarning, match=f"{words}.*scratch="):
        kernel[blocks_of(len(slots))](slots, count)

    assert slots.sort().values.tolist() == list(range(len(slots))) and kernel.result.verified == "none"


@triton.jit
def from_starts(out, x, starts, BLOCK: tl.constexpr):
    i = tl.load(starts + tl.program_id(0)) + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i))


def test_a_grid_function_may_fill_an_argument():
    kernel, starts = tuned(from_starts, 256, 512, key=[]), torch.zeros(4, dtype=torch.int32, device=DEVICE)

    def grid(meta):
        starts.copy_(torch.arange(4) * meta["BLOCK"])
        return (N // meta["BLOCK"],)

    kernel[grid](out := torch.zeros(N, device=DEVICE), rand(N), starts)

    assert torch.equal(out, rand(N)) and kernel.result.verified == "agreement"
