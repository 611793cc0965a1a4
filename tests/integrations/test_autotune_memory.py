"""Kernels whose memory is hard to copy: tables of pointers, bare addresses, large pools, and too little room."""

import pytest
import triton_kernels as kernels
from jobs import statuses
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, timed, tl, torch, triton, tuned

import truetune as tt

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


@pytest.mark.parametrize(("fault", "deterministic"), [(1, False), (2, False), pytest.param(1, True, marks=gpu)])
def test_a_pool_is_checked_by_the_parts_that_any_config_changes(monkeypatch, request, fault, deterministic):
    monkeypatch.setattr("truetune.backends.triton.live_runner.LEAST_POOL_BYTES", 1 << 20)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False) if deterministic else None)
    deterministic and torch.use_deterministic_algorithms(True)
    kernel, pool = tt.autotune(configs("WRONG", 0, 3, fault), [])(kernels.bump_rows), rand(512, 1024)
    right = pool.clone()
    right[[1, 60]] += 1

    with pytest.warns(tt.TuningWarning, match="1 of 3 configs fail") as said:
        kernel[(2,)](pool, torch.tensor([1, 60], device=DEVICE))

    assert [wrong for wrong, status in statuses(kernel.result, "WRONG").items() if status == "ok"] == [0, 3]
    assert torch.equal(pool, right) and not any("gate" in str(each.message) for each in said)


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
