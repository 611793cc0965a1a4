"""How far a stored pick is trusted, and what tells two picks apart. A new tuner stands for a new process."""

import errno
import gc
import math
import warnings
import weakref

import pytest
import triton_kernels as kernels
from jobs import statuses
from stores import run
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, timed, tl, torch, triton, tuned

import truetune as tt

pytestmark = pytest.mark.usefixtures("kernel_db")


def in_whole_blocks(kernel, n):
    """Return whether a launch is right, on a grid that is right only for a BLOCK that divides n."""
    return added(kernel, n, grid=lambda meta: (n // meta["BLOCK"],))


def larger_is_faster(kernel=kernels.add, **options):
    return tt.autotune(**{"key": []} | timed({128: 3, 256: 2, 512: 1}) | options)(kernel)


@pytest.mark.parametrize("earlier", [[], [512]], ids=["first call", "later call"])
def test_a_stored_pick_is_checked_before_it_runs_on_other_shapes(earlier):
    assert in_whole_blocks(larger_is_faster(), 512)
    kernel = larger_is_faster()
    assert all(in_whole_blocks(kernel, n) for n in earlier)

    with pytest.warns(tt.TuningWarning) as said:
        assert in_whole_blocks(kernel, 768)

    assert kernel.best_config.kwargs == {"BLOCK": 256} and "BLOCK=512" in str(said[0].message)


def test_a_pick_that_replaced_a_stored_one_is_checked_on_other_shapes_too():
    first, kernel = (larger_is_faster(**timed({16: 6, 64: 4, 32: 5, 128: 3, 256: 2, 512: 1})) for _ in range(2))
    assert in_whole_blocks(first, 512)

    with pytest.warns(tt.TuningWarning):
        assert in_whole_blocks(kernel, 768) and in_whole_blocks(kernel, 640)

    assert kernel.best_config.kwargs == {"BLOCK": 128}


@triton.jit
def sum_of_first(out, x, n, start, BLOCK: tl.constexpr):
    """Is right only for a BLOCK that divides n."""
    i = tl.arange(0, 128)
    tl.store(out, tl.sum(tl.load(x + start + i, i < n // BLOCK * BLOCK, 0)))


def summing():
    return tt.autotune(key=[], **timed({16: 3, 32: 2, 64: 1}))(sum_of_first)


def sums(kernel, x, **scalars):
    kernel[(1,)](out := torch.empty(1, device=DEVICE), x, **scalars)
    return out.item() == pytest.approx(x[scalars["start"] :][: scalars["n"]].sum().item(), abs=1e-4)


def test_keywords_that_swap_their_values_are_other_scalars():
    assert sums(summing(), x := rand(256), n=64, start=96) and sums(kernel := summing(), x, n=64, start=96)

    with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
        assert sums(kernel, x, start=64, n=96)


def test_real_values_on_one_shape_do_not_vouch_for_another_that_saw_only_zeros():
    assert sums(summing(), x := rand(256), n=64, start=0)
    kernel = summing()
    assert sums(kernel, 0 * x, n=96, start=0) and sums(kernel, x, n=64, start=0)

    with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
        assert sums(kernel, x, n=96, start=0)


def test_a_stored_pick_from_a_space_is_looked_up_once_for_each_shape(monkeypatch):
    def tuner():
        return tt.autotune(tt.Space({"BLOCK": [512, 1024]}), [])(kernels.add)

    assert added(tuner(), 256) and added(kernel := tuner(), 256) and added(kernel, 300)
    monkeypatch.delattr("truetune.integrations.triton.choosing.Choice")

    assert added(kernel, 256) and added(kernel, 300)


def test_after_many_checks_only_a_call_of_a_new_kind_gets_one(monkeypatch):
    monkeypatch.setattr("truetune.integrations.triton.watch._MOST_OUTLINES", 1)
    launches = []
    counting = triton.heuristics({"y": lambda named: launches.append(named["n"])})(kernels.add)

    def call(kernel, n):
        kernel[lambda meta: (n // meta["BLOCK"],)](out := torch.zeros(n, device=DEVICE), x := rand(n), n=n)
        return torch.equal(out, x)

    assert call(larger_is_faster(counting), 2560)
    kernel = larger_is_faster(counting)
    launches.clear()

    assert call(kernel, 2560) and call(kernel, 3584) and launches == [2560, 3584]
    with pytest.warns(tt.TuningWarning):
        assert call(kernel, 768)


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("same_process", [True, False])
def test_a_warm_up_on_blank_values_is_not_verified_and_real_ones_are_checked(value, same_process):
    def tuner():
        return tt.autotune(key=[], **timed({16: 3, 32: 2, 64: 1}))(kernels.row_sums)

    kernel, out, x = tuner(), torch.empty(1, device=DEVICE), rand(96)
    kernel[(1,)](out, torch.full_like(x, value))
    assert (kernel.best_config.kwargs, kernel.result.verified) == ({"BLOCK": 64}, "none")

    kernel = kernel if same_process else tuner()
    with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
        kernel[(1,)](out, x)

    assert kernel.result.verified == "agreement" and out.item() == pytest.approx(x.sum().item(), abs=1e-4)


@triton.jit
def centre_in_place(x, lengths, BLOCK: tl.constexpr):
    """Is right only for a BLOCK that divides the length."""
    i, n = tl.arange(0, 128), tl.load(lengths)
    values = tl.load(x + i)
    tl.store(x + i, 1 + values - tl.sum(tl.where(i < n // BLOCK * BLOCK, values, 0)) / n)


@pytest.mark.parametrize("same_process", [True, False])
def test_zeros_that_are_updated_in_place_are_not_made_real_by_a_tensor_of_indices(same_process):
    def tuner():
        return tt.autotune(key=[], **timed({16: 3, 32: 2, 64: 1}))(centre_in_place)

    kernel, lengths, x = tuner(), torch.tensor([96], dtype=torch.int32, device=DEVICE), rand(128)
    kernel[(1,)](0 * x, lengths)

    with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
        (kernel if same_process else tuner())[(1,)](x, lengths)

    torch.testing.assert_close(x, 1 + rand(128) - rand(128)[:96].mean())


def test_an_empty_first_call_settles_nothing():
    kernel = tuned(kernels.faulty, 64, 512, 1024, key=[])
    kernel[blocks_of(0)](rand(0), rand(0), 0)
    assert kernel.result.verified == "none"

    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        kernel[blocks_of(N)](out := torch.zeros(N, device=DEVICE), x := rand(N), N)

    assert torch.equal(out, x)


def test_a_kernel_that_only_ever_sees_zeros_says_so_once():
    kernel, zeros = tuned(kernels.add, 512, 1024), torch.zeros(N, device=DEVICE)

    with pytest.warns(tt.TuningWarning, match="unverified.*Warm it up on real values") as said:
        for _ in range(40):
            kernel[blocks_of(N)](torch.empty_like(zeros), zeros, zeros, N)

    assert len(said) == 1


def test_with_tuning_off_the_nearest_stored_or_shipped_pick_runs_with_one_warning(kernel_db, monkeypatch):
    def blocks(*sizes, **options):
        kernel = tt.autotune(key=["n"], **timed({128: 1, 256: 1, 512: 1}), **options)(kernels.add)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            used = [added(kernel, n) and kernel.best_config.kwargs["BLOCK"] for n in sizes]
        assert kernel.result is None
        return used, sum("tuning is off" in str(each.message) for each in said)

    for n, times in (64, {128: 3, 256: 1, 512: 2}), (512, {128: 3, 256: 2, 512: 1}):
        assert added(tt.autotune(key=["n"], **timed(times))(kernels.add), n)
    picks = kernel_db.with_name("picks.json")
    assert run("export", kernel_db, "-o", picks).exit_code == 0
    monkeypatch.setenv("TRUETUNE_TUNE", "0")

    assert blocks(64, 512) == ([256, 512], 0)
    assert blocks(1, 100, 400, 2000) == ([256, 256, 512, 512], 1)
    kernel_db.unlink()
    assert blocks(100, 512, 2000, picks=picks) == ([256, 512, 512], 1)
    assert blocks(512) == ([128], 1)


def test_with_tuning_off_a_pick_that_was_made_on_zeros_is_checked_also_once_shipped(kernel_db, monkeypatch):
    def tuner(**options):
        return tt.autotune(key=[], **timed({16: 3, 32: 2, 64: 1}), **options)(kernels.row_sums)

    out, x = torch.empty(1, device=DEVICE), rand(96)
    tuner()[(1,)](out, 0 * x)
    picks = kernel_db.with_name("picks.json")
    assert run("export", kernel_db, "-o", picks).exit_code == 0
    monkeypatch.setenv("TRUETUNE_TUNE", "0")

    for options in {}, {"db": ":memory:", "picks": picks}:
        with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
            tuner(**options)[(1,)](out.zero_(), x)
        assert out.item() == pytest.approx(x.sum().item(), abs=1e-4)


def test_keywords_in_any_order_and_arguments_by_position_share_a_pick():
    kernel, x = tuned(kernels.add, 512, 1024), rand(N)
    named = {"out": torch.empty_like(x), "x": x, "y": x.half(), "n": N}

    kernel[blocks_of(N)](*named.values())
    kernel[blocks_of(N)](**dict(reversed(named.items())))
    (again := tuned(kernels.add, 512, 1024))[blocks_of(N)](**dict(reversed(named.items())))

    assert (len(kernel.cache), again.result.measured) == (1, 0)


def test_a_pick_that_is_put_in_the_cache_under_tritons_own_key_runs():
    kernel, x = tuned(kernels.add), rand(N)
    kernel.cache[N, "torch.float16", "torch.float32"] = given = triton.Config({"BLOCK": 1024})

    kernel[blocks_of(N)](x=x.half(), out=x, y=None, n=N)

    assert kernel.best_config is given and kernel.result is None


def test_types_inside_a_tuple_and_a_float_in_the_key_get_their_own_picks():
    pairs, sizes = tuned(kernels.copy_pair, 512, 1024, key=[]), tuned(kernels.add, 512, 1024)

    for x, n in (rand(N), 600), (rand(N).half(), 600.0):
        pairs[blocks_of(N)]((torch.empty_like(x), x))
        sizes[blocks_of(N)](torch.empty(N, device=DEVICE), rand(N), None, n)

    assert [(len(each.cache), each.result.measured) for each in (pairs, sizes)] == [(2, 2), (2, 2)]


def test_a_tensor_in_the_key_counts_by_its_shape_and_is_not_kept_alive():
    kernel, alive = tuned(kernels.increment, 512, 1024, key=["x"]), []

    for _ in range(2):
        kernel[blocks_of(N)](x := rand(N), N)
        alive.append(weakref.ref(x.untyped_storage()))
    del x
    gc.collect()

    assert len(kernel.cache) == 1 and [each() for each in alive] == [None, None]


@triton.jit
def step(values):
    return values * 2


first_step = step


@triton.jit
def step(values):
    return values * 3


@pytest.mark.parametrize("key", [[], ["F"]])
def test_an_edited_function_argument_is_tuned_again(key):
    def measured(function):
        kernel = tuned(kernels.applies, 512, 1024, key=key)
        kernel[blocks_of(N)](torch.empty(N, device=DEVICE), rand(N), function)
        return kernel.result.measured

    assert [measured(first_step), measured(first_step), measured(step)] == [2, 0, 2]


@triton.jit
def overflows_for_an_int(out, x, F: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, (tl.load(x + i).to(tl.int32) * F * 65536).to(tl.float32))


@triton.jit
def at_most(out, x, F: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.minimum(tl.load(x + i), F))


@pytest.mark.parametrize(
    ("function", "values"),
    [(overflows_for_an_int, [1.0, 1]), (kernels.applies, [first_step, step]), (at_most, [math.inf, 1.0])],
    ids=["1.0 and 1", "functions of one name", "infinity"],
)
def test_configs_that_look_alike_are_each_tried(function, values):
    kernel = tt.autotune(configs("F", *values), [], strict=False)(function)
    x = 4096 * torch.arange(16.0, device=DEVICE)
    function[(1,)](of_the_first := torch.empty_like(x), x, values[0], 16)

    with pytest.warns(tt.TuningWarning, match="2 of 2 configs fail"):
        kernel[(1,)](out := torch.empty_like(x), x, BLOCK=16)

    assert len(statuses(kernel.result, "F")) == 2 and torch.equal(out, of_the_first)


def test_a_full_disk_is_blamed_on_no_config():
    def hook(named):
        if is_full and named["BLOCK"] == 1024:
            raise OSError(errno.ENOSPC, "No space left on device", "kernel.cubin")

    def tuner():
        return tt.autotune(configs("BLOCK", 256, 512, 1024, pre_hook=hook), [])(kernels.add)

    is_full = True
    with pytest.raises(tt.InputError, match="a disk is full"):
        added(tuner())
    is_full = False

    assert added(kernel := tuner()) and set(statuses(kernel.result, "BLOCK").values()) == {"ok"}


def test_a_kernel_is_tuned_on_a_file_system_that_cannot_lock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", refuse)
    with pytest.warns(tt.TuningWarning, match="will not be kept.*cannot lock"):
        assert added(kernel := tuned(kernels.add, 512, 1024))

    assert kernel.result.verified == "agreement"


def test_the_store_stays_put_when_inductor_moves_tritons_cache(tmp_path, monkeypatch):
    for name in ("TRUETUNE_DB", "TRUETUNE_CACHE_DIR"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))

    def measured(folder):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / folder))
        kernel = tuned(kernels.add, 512, 1024)
        assert added(kernel)
        return kernel.result.measured

    assert [measured("mine"), measured("inductor/triton/0"), measured("another")] == [2, 0, 2]
