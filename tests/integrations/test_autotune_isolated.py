"""`isolate=True`: a worker opens the call's case, and launches each config first."""

import os
import threading

import pytest
import triton_kernels as kernels
from jobs import statuses
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, tl, torch, triton, tuned

import truetune as tt

pytestmark = pytest.mark.usefixtures("kernel_db")


def test_a_config_that_ends_its_worker_costs_only_itself_and_the_next_worker_has_the_same_call():
    caller = os.getpid()

    def hook(named):
        if os.getpid() != caller:
            out, x = named["pair"]
            assert x.data_ptr() - out.data_ptr() == 4 * (N + 1) and x.tolist() == first_values
            if named["BLOCK"] == 512:
                os._exit(1)

    both = rand(2 * N + 1)
    first_values = both[N + 1 :].tolist()
    kernel = tt.autotune(configs("BLOCK", 256, 512, 1024, pre_hook=hook), [], isolate=True)(kernels.copy_pair)

    with pytest.warns(tt.TuningWarning, match="1 crashed"):
        kernel[blocks_of(N)]((both[:N], both[N + 1 :]))

    assert statuses(kernel.result, "BLOCK") == {256: "ok", 512: "crashed", 1024: "ok"}
    assert both[:N].tolist() == first_values


def test_a_table_points_to_the_workers_own_tensors():
    kernel, x = tuned(kernels.through_table, 512, 1024, isolate=True), rand(N)

    kernel[blocks_of(N)](torch.tensor([x.data_ptr()], device=DEVICE), N)

    assert torch.equal(x, rand(N) + 1) and statuses(kernel.result, "BLOCK") == {512: "ok", 1024: "ok"}


@triton.jit
def magnitude(x):
    return tl.abs(x)


def test_a_function_may_be_an_argument_and_a_space_may_give_the_configs():
    lock = threading.Lock()  # a rule stays in the caller's process, so it need not be picklable
    space = tt.Space({"BLOCK": [512, 1024]}, where=[lambda BLOCK: not lock.locked()])
    kernel, out = tt.autotune(space, [], isolate=True)(kernels.applies), torch.zeros(N, device=DEVICE)

    kernel[blocks_of(N)](out, rand(N), magnitude)

    assert torch.equal(out, rand(N).abs()) and statuses(kernel.result, "BLOCK") == {512: "ok", 1024: "ok"}


def test_a_grid_that_cannot_be_sent_is_a_clear_error():
    lock = threading.Lock()

    with pytest.raises(tt.InputError, match=r"isolate=True cannot send.*uses lock"):
        added(tuned(kernels.add, 512, 1024, isolate=True), grid=lambda meta: (N // meta["BLOCK"] + lock.locked(),))


def test_tensors_that_a_worker_has_no_room_for_are_not_copied(monkeypatch):
    monkeypatch.setattr("truetune.backends.triton.isolation.usable_bytes", lambda: 4 * N)
    monkeypatch.setattr("truetune.devices.torch.memory.TorchMemory.download", pytest.fail)

    with pytest.warns(tt.TuningWarning, match="first config.*too little free memory"):
        assert added(tuned(kernels.add, 512, 1024, isolate=True))
