"""What differs between releases of Triton. CI runs this file on the oldest and the newest too."""

import math

import pytest
import triton_kernels as kernels
from jobs import statuses
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, timed, tl, torch, triton, tuned

import truetune as tt
from truetune.toolchain.triton import internals

pytestmark = pytest.mark.usefixtures("kernel_db")


def test_a_wrong_config_is_refused_and_the_pick_is_stored():
    for measured in (3, 0):
        kernel, x = tt.autotune(key=["n"], **timed({128: 3, 512: 2, 64: 1}))(kernels.faulty), rand(128)

        with pytest.warns(tt.TuningWarning, match="1 wrong"):
            kernel[blocks_of(128)](out := torch.zeros_like(x), x, 128)

        assert torch.equal(out, x) and (kernel.best_config.kwargs, kernel.result.measured) == ({"BLOCK": 512}, measured)


def test_the_patch_reaches_tritons_own_tuner():
    kernel, x = triton.autotune(key=["n"], **timed({512: 2, 1024: 1}))(kernels.increment), rand(N)

    with tt.patch_triton():
        kernel[blocks_of(N)](x, N)

    assert torch.equal(x, rand(N) + 1) and kernel.result.verified == "agreement"


def test_an_argument_to_reset_to_zero_may_be_none():
    kernel, x = tuned(kernels.add, 512, 1024, reset_to_zero=["y"], restore_value=["y"]), rand(N)

    kernel[blocks_of(N)](out := torch.zeros_like(x), x, None, N)

    assert torch.equal(out, x)


def test_a_share_that_rounds_to_no_config_keeps_one_and_a_time_of_nan_loses():
    pruned = tuned(kernels.add, 512, 1024, prune_configs_by={"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 0.1})
    unsure = tt.autotune(key=[], **timed({512: math.nan, 1024: 1}))(kernels.add)

    assert [added(each) and each.best_config.kwargs["BLOCK"] for each in (pruned, unsure)] == [1024, 1024]


@pytest.mark.skipif(not hasattr(tl, "atomic_load"), reason="this Triton has no atomic_load")
def test_what_an_atomic_store_writes_is_checked():
    kernel, x = tuned(kernels.atomic_copy, 64, 128, 256, key=[]), torch.arange(256, dtype=torch.int32, device=DEVICE)

    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        kernel[blocks_of(256)](out := torch.zeros_like(x), x)

    assert torch.equal(out, x) and statuses(kernel.result, "BLOCK")[64] == "wrong"


@pytest.mark.skipif(not hasattr(triton.knobs.autotuning, "listener"), reason="this Triton has no listener")
def test_the_listener_hears_of_each_tuning_and_of_each_stored_pick(monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **facts: heard.append(facts))

    for kernel in tuned(kernels.add, 512, 1024), tuned(kernels.add, 512, 1024):
        assert added(kernel) and added(kernel)

    assert [(each["cache_hit"], each["duration"] is None) for each in heard] == [(False, False), (True, True)]
    assert (heard[1]["fn"], heard[1]["best_config"]) == (kernels.add, kernel.best_config)
    assert heard[1]["key"] in kernel.cache and heard[1]["configs_timings"].keys() == set(kernel.configs)


def test_a_triton_that_is_too_old_or_has_moved_a_name_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(tt.InputError, match=r"3\.3\.1 is too old.*3\.4 to 3\.9"):
        patch.setattr(triton, "__version__", "3.3.1")
        internals.require.__wrapped__()
    monkeypatch.delattr(triton.compiler.CompiledKernel, "_init_handles")

    with pytest.raises(tt.InputError, match=r"has no .*CompiledKernel\._init_handles"):
        internals.require.__wrapped__()


def test_a_plain_function_is_refused():
    with pytest.raises(tt.InputError, match=r"made by triton\.jit"):
        tt.autotune(configs("BLOCK", 1, 2), [])(lambda x, BLOCK: x)
