"""A config runs only where it has been checked, and coming first proves nothing."""

import json
import warnings

import pytest
import triton_kernels as kernels
from jobs import statuses
from stores import run
from triton_kernels import DEVICE, N, blocks_of, configs, rand, timed, tl, torch, triton, tuned, until_tuned

import truetune as tt
from truetune.integrations.triton.watch import Watch

pytestmark = pytest.mark.usefixtures("kernel_db")


@pytest.fixture
def quiet(kernel_db):
    warnings.simplefilter("ignore", tt.TuningWarning)


@triton.jit
def total(out, x, n, BLOCK: tl.constexpr):
    """Is right only for a BLOCK that divides n."""
    i = tl.arange(0, 4096)
    tl.store(out, tl.sum(tl.load(x + i, i < n // BLOCK * BLOCK, 0)))


def larger_is_faster(*blocks, kernel=total, key=(), **options):
    return tt.autotune(key=key, **timed({each: 1000 / each for each in blocks}), **options)(kernel)


def sums(kernel, n, x=None):
    x = rand(n) if x is None else x
    kernel[(1,)](out := torch.empty(1, device=DEVICE), x, n)
    return out.item() == pytest.approx(x.sum().item(), abs=1e-3)


def block(kernel):
    return kernel.best_config.kwargs["BLOCK"]


# Splits


@pytest.mark.parametrize(
    ("blocks", "n"),
    [((256, 128, 64, 32, 16), 320), ((64, 128, 256, 32, 16), 320), ((256, 64), 320), ((256, 128, 64, 32, 16), 304)],
    ids=["two first", "two later", "one against one", "two that stand alone"],
)
def test_a_split_is_an_error_that_names_the_elements_and_the_way_out(blocks, n):
    kernel, out = larger_is_faster(*blocks), torch.zeros(1, device=DEVICE)

    with pytest.raises(tt.TuningError, match=r"(?s)starting at out\[0\].*reference=.*strict=False"):
        kernel[(1,)](out, rand(n), n)

    assert not out.any()


def test_a_split_on_one_size_does_not_bar_another_in_this_process_or_the_next():
    kernel = larger_is_faster(256, 128, 64, 32)
    assert sums(kernel, 512)

    with pytest.raises(tt.TuningError):
        sums(kernel, 320)

    assert sums(kernel, 512) and sums(larger_is_faster(256, 128, 64, 32), 1024) and sums(kernel, 768)


@pytest.mark.parametrize("how", ["argument", "environment", "patch"])
def test_only_an_explicit_word_goes_on_after_a_split(monkeypatch, how):
    monkeypatch.setenv("TRUETUNE_STRICT", "0" if how == "environment" else "")
    decorator = triton.autotune if how == "patch" else tt.autotune
    kernel = decorator(configs("BLOCK", 64, 256), [], **{"strict": False} if how == "argument" else {})(total)

    with tt.patch_triton(strict=False if how == "patch" else None), pytest.warns(tt.TuningWarning, match="the first"):
        assert sums(kernel, 320)


def test_launch_options_add_no_votes(quiet):
    wrong = [triton.Config({"BLOCK": 256}, num_warps=warps) for warps in (1, 2, 4)]

    assert sums(tt.autotune([*wrong, *configs("BLOCK", 32, 64)], [])(total), 320)
    with pytest.raises(tt.TuningError):
        sums(tt.autotune([*wrong, *configs("BLOCK", 64)], [], db=":memory:")(total), 320)


def test_configs_that_differ_only_in_launch_options_are_tuned_quietly_and_not_called_verified():
    def tuner():
        return tt.autotune([triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2, 4)], [])(total)

    first, second = tuner(), tuner()

    assert sums(first, 320) and sums(second, 320) and sums(second, 128)
    assert (first.result.verified, first.result.measured, second.result.measured) == ("none", 3, 0)


@triton.jit
def append(cache, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(cache + i, tl.load(x + i, i < n, 0.0))


@pytest.mark.parametrize("blocks", [(16, 32, 64, 256), (256, 64, 32), (64, 256)])
def test_a_config_that_writes_more_than_most_is_not_preferred(blocks):
    cache = torch.ones(512, device=DEVICE)

    with pytest.raises(tt.TuningError, match=r"cache\[192\]"):
        larger_is_faster(*blocks, kernel=append)[blocks_of(192)](cache, rand(192), 192)

    assert cache.unique().tolist() == [1]


def test_configs_that_write_less_than_most_are_dropped_though_they_come_first(quiet):
    kernel = larger_is_faster(256, 128, 64, 16, 8, kernel=kernels.add)

    assert kernels.added(kernel, 320, grid=lambda meta: (320 // meta["BLOCK"],)) and block(kernel) == 64


# Kinds of call


@pytest.mark.parametrize("keyed", [{}, {"key": ["n"], "bucket": ["n"]}], ids=["no key", "a bucket"])
def test_a_fresh_pick_is_checked_on_another_size_and_each_size_keeps_its_config(quiet, keyed):
    kernel = larger_is_faster(32, 64, 256, **keyed)

    assert [sums(kernel, n) and block(kernel) for n in (512, 320, 512, 320)] == [256, 64, 256, 64]


def test_a_pick_is_not_borne_out_by_a_first_config_that_drops_the_same_tail():
    kernel = larger_is_faster(128, 256, 64, 32, 16)
    assert sums(kernel, 512)

    with pytest.raises(tt.TuningError):
        sums(kernel, 320)


@triton.jit
def first_block_total(out, x, n, BLOCK: tl.constexpr):
    """Is right only for a BLOCK of at least n."""
    i = tl.arange(0, 4096)
    tl.store(out, tl.sum(tl.load(x + i, (i < n) & (i < BLOCK), 0)))


def test_after_many_sizes_one_that_outgrows_the_pick_is_still_checked(quiet):
    kernel = tt.autotune(key=[], **timed({1024: 3, 512: 2, 256: 1}))(first_block_total)

    assert all(sums(kernel, n) for n in range(201, 241, 2)) and block(kernel) == 256
    assert sums(kernel, 257) and block(kernel) == 512


@pytest.mark.parametrize(("blocks", "step", "n"), [((32, 64, 256), 256, 320), ((16, 32, 96), 96, 160)], ids=str)
def test_after_many_sizes_one_that_the_pick_does_not_divide_is_still_checked(quiet, monkeypatch, blocks, step, n):
    monkeypatch.setattr("truetune.integrations.triton.watch._MOST_OUTLINES", 4)
    kernel = larger_is_faster(*blocks)

    assert all(sums(kernel, step * each) for each in range(1, 9)) and block(kernel) == step
    assert sums(kernel, n)


@pytest.mark.parametrize(("gain", "most"), [(1, 24), (0, 32)], ids=["real", "outputs of zero"])
def test_many_lengths_and_learning_rates_pay_for_few_checks(quiet, monkeypatch, gain, most):
    checks, note = [], Watch.note
    monkeypatch.setattr(Watch, "note", lambda *arguments: checks.append(note(*arguments)))
    kernel = tt.autotune(key=[], **timed({1024: 2, 512: 1}))(scaled)

    for n in range(200, 500):
        kernel[(1,)](out := torch.empty(n, device=DEVICE), x := rand(n), n, gain / n)

    torch.testing.assert_close(out, gain * x / n)
    assert 16 <= len(checks) <= most and block(kernel) == (512 if gain else 1024)


@triton.jit
def scaled(out, x, n, rate, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, rate * tl.load(x + i, i < n), i < n)


@triton.jit
def reverse(out, x, BLOCK: tl.constexpr):
    """In place, it is right only if one step takes all 64 elements."""
    for step in tl.static_range((64 + BLOCK - 1) // BLOCK):
        i = step * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + 63 - i, i < 64)
        tl.debug_barrier()
        tl.store(out + i, values, i < 64)
        tl.debug_barrier()


def test_a_call_in_place_is_another_kind(quiet):
    kernel, x = tt.autotune(key=[], **timed({64: 3, 128: 2, 32: 1}))(reverse), rand(64)
    kernel[(1,)](torch.empty_like(x), x)
    assert block(kernel) == 32

    kernel[(1,)](x, x)

    assert torch.equal(x, rand(64).flip(0))


@triton.jit
def greatest(out, x, gains, BLOCK: tl.constexpr):
    """Has 96 elements, so a BLOCK of 64 drops the last 32."""
    i = tl.arange(0, 128)
    tl.store(out, tl.load(gains + 1) * tl.max(tl.load(x + i, i < 96 // BLOCK * BLOCK, -1e9)))


@pytest.mark.parametrize("warm_ups", [1, 40])
@pytest.mark.parametrize("value", [1.0, -0.5])
def test_a_warm_up_on_a_constant_proves_nothing(quiet, value, warm_ups):
    kernel, out = larger_is_faster(16, 32, 64, kernel=greatest), torch.empty(1, device=DEVICE)
    gains = torch.arange(4.0, device=DEVICE)
    for _ in range(warm_ups):
        kernel[(1,)](out, torch.full((96,), value, device=DEVICE), gains)
    assert kernel.result.verified == "none"

    for _ in range(30):
        kernel[(1,)](out, torch.arange(96.0, device=DEVICE), gains)
        assert out.item() == 95

    assert (block(kernel), kernel.result.verified) == (32, "agreement")


def test_the_pick_takes_over_for_good_once_a_long_warm_up_has_ended(quiet):
    kernel, used = larger_is_faster(256, 512, kernel=kernels.add), []

    for x in [torch.ones(N, device=DEVICE)] * 40 + [rand(N)] * 30:
        kernel[blocks_of(N)](torch.empty_like(x), x, None, N)
        used.append(block(kernel))

    assert used[33:] == [256] * 31 + [512] * 6


def test_one_constant_input_among_real_ones_is_no_reason_to_hold_the_pick_back():
    kernel, ones = larger_is_faster(256, 512, kernel=kernels.add), torch.ones(N, device=DEVICE)

    for _ in range(40):
        kernel[blocks_of(N)](torch.empty_like(ones), rand(N), ones, N)
        assert (block(kernel), kernel.result.verified) == (512, "agreement")


def test_in_the_background_the_first_config_serves_a_new_size_until_it_is_checked(quiet):
    kernel = larger_is_faster(32, 64, 256, background=True)
    until_tuned(kernel, lambda: sums(kernel, 512))

    used = []
    while 64 not in used:
        assert sums(kernel, 320) and len(used) < 5000
        used.append(block(kernel))

    assert set(used) == {32, 64} and sums(kernel, 512) and block(kernel) == 256


def test_after_an_error_in_the_background_a_pick_serves_only_the_calls_that_it_passed_on(quiet, monkeypatch):
    def refuse_320(named, reset_only=False):
        if named["n"] == 320 and not reset_only:
            raise ValueError

    monkeypatch.setattr("truetune.integrations.triton.watch._MOST_OUTLINES", 1)
    kernel = larger_is_faster(64, 256, background=True, pre_hook=refuse_320)
    until_tuned(kernel, lambda: sums(kernel, 1280))
    assert sums(kernel, 1792) and block(kernel) == 256  # it is of the same kind

    with pytest.raises(tt.TuningError, match="none of its 2 configs can run"):
        until_tuned(kernel, lambda: sums(kernel, 320))

    monkeypatch.setattr("truetune.integrations.triton.new_call.is_capturing", lambda device: True)
    assert [sums(kernel, n) and block(kernel) for n in (1280, 1792)] == [256, 64]


def test_where_no_check_may_run_a_new_kind_takes_the_first_config_that_has_not_failed(quiet, monkeypatch):
    kernel = larger_is_faster(256, 32, 64)
    assert sums(kernel, 320) and block(kernel) == 64
    monkeypatch.setattr("truetune.integrations.triton.new_call.is_capturing", lambda device: True)

    assert [sums(kernel, n) and block(kernel) for n in (320, 448, 96)] == [64, 64, 32]
    assert sums(again := larger_is_faster(256, 32, 64), 96) and block(again) == 32


# Tuning off


@pytest.fixture
def shipped(kernel_db, monkeypatch, quiet):
    def ship(kernel, n):
        assert sums(kernel, n)
        picks = kernel_db.with_name("picks.json")
        assert run("export", kernel_db, "-o", picks).exit_code == 0
        kernel_db.unlink()
        monkeypatch.setenv("TRUETUNE_TUNE", "0")
        monkeypatch.setenv("TRUETUNE_PICKS", str(picks))
        return picks

    return ship


@pytest.mark.parametrize("key", [[], ["n"]])
@pytest.mark.parametrize("has_a_hash", [True, False])
def test_a_shipped_pick_runs_where_it_passes_and_nothing_is_timed_or_stored(shipped, kernel_db, key, has_a_hash):
    picks = shipped(larger_is_faster(32, 64, 256, key=key), 512)
    document = json.loads(picks.read_text())
    assert document["jobs"][0]["picks"][0].pop("source")
    if not has_a_hash:
        picks.write_text(json.dumps(document))
    kernel = tt.autotune(configs("BLOCK", 32, 64, 256), key, do_bench=pytest.fail)(total)

    assert [sums(kernel, n) and block(kernel) for n in (512, 1024, 320, 512)] == [256, 256, 32, 256]
    assert kernel.result is None and not kernel_db.exists()


def test_a_first_config_that_failed_does_not_overrule_a_shipped_pick_nor_stand_in_for_it(shipped, monkeypatch):
    shipped(larger_is_faster(256, 32, 64), 320)

    assert sums(kernel := tuned(total, 256, 32, 64, key=[]), 320) and block(kernel) == 64
    monkeypatch.setattr("truetune.integrations.triton.new_call.is_capturing", lambda device: True)
    assert sums(kernel := tuned(total, 256, 32, 64, key=[]), 320) and block(kernel) == 32


def test_a_shipped_pick_for_another_source_is_said_to_be_so_and_checked(shipped):
    picks = shipped(larger_is_faster(32, 64, 256), 512)
    document = json.loads(picks.read_text())
    document["jobs"][0]["picks"][0]["source"] = "edited"
    picks.write_text(json.dumps(document))

    with pytest.warns(tt.TuningWarning) as said:
        assert sums(tuned(total, 32, 64, 256, key=[]), 320)

    assert "another source" in str(said[0].message)


def test_a_file_of_picks_that_is_written_again_is_read_again(shipped):
    picks = shipped(larger_is_faster(32, 64, 256), 512)
    assert sums(kernel := tuned(total, 32, 64, 256, key=[]), 512) and block(kernel) == 256

    picks.write_text(picks.read_text().replace('"BLOCK": 256', '"BLOCK": 64'))

    assert sums(kernel := tuned(total, 32, 64, 256, key=[]), 512) and block(kernel) == 64


def test_a_kernel_is_tuned_once_tuning_is_on_again(quiet, monkeypatch):
    kernel = larger_is_faster(32, 64)
    monkeypatch.setenv("TRUETUNE_TUNE", "0")
    assert sums(kernel, 64) and sums(kernel, 64) and block(kernel) == 32

    monkeypatch.delenv("TRUETUNE_TUNE")

    assert sums(kernel, 64) and block(kernel) == 64


# Other inputs


@triton.jit
def relu(out, x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, 64))
    tl.store(out + tl.arange(0, 64), values if BLOCK == 256 else tl.maximum(values, 0))


def on_positive_inputs(*blocks, **options):
    kernel = larger_is_faster(*blocks, kernel=relu, **options)
    kernel[(1,)](torch.empty(64, device=DEVICE), rand(64).abs())
    return kernel


@pytest.mark.parametrize("blocks", [(64, 128, 256), (256, 64, 128)], ids=["last", "first"])
def test_a_dropped_relu_is_refused_by_the_reference_on_inputs_of_both_signs(quiet, blocks):
    kernel = on_positive_inputs(*blocks, reference=lambda x: {"out": x.relu()})

    assert statuses(kernel.result, "BLOCK") == {64: "ok", 128: "ok", 256: "wrong"}


@triton.jit
def row_differences(out, a, b, BLOCK: tl.constexpr):
    """Is right unless BLOCK is 256."""
    at = 32 * tl.arange(0, 64)[:, None] + tl.arange(0, 32)
    left, right = tl.load(a + at), tl.load(b + at)
    tl.store(
        out + tl.arange(0, 64), 2 * tl.sum(left - right, 1) if BLOCK == 256 else tl.sum(left, 1) - tl.sum(right, 1)
    )


@pytest.mark.parametrize("blocks", [(64, 256), (256, 64)], ids=["last", "first"])
def test_a_fault_that_hides_among_terms_that_cancel_is_refused(quiet, blocks):
    kernel = larger_is_faster(*blocks, kernel=row_differences, reference=lambda a, b: {"out": (a - b).sum(1)})
    a, gaps = torch.randn(2, 64, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    kernel[(1,)](torch.empty(64, device=DEVICE), 1e5 * a, 1e5 * a + gaps / 10)

    assert statuses(kernel.result, "BLOCK") == {64: "ok", 256: "wrong"}
    assert block(kernel) == 64


def test_without_a_reference_a_dropped_relu_is_outvoted_or_an_error_unless_the_range_is_stated():
    with pytest.warns(tt.TuningWarning, match="positive and negative.*ranges="):
        assert block(on_positive_inputs(64, 128, 256)) == 128
    with pytest.raises(tt.TuningError, match="positive and negative"):
        on_positive_inputs(256, 64, 128, db=":memory:")

    assert block(on_positive_inputs(64, 128, 256, ranges={"x": (0, None)})) == 256
