"""Tuning leaves the caller's state alone and is not bent by it, and ranks stay in step."""

import gc
import json
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import triton_kernels as kernels
from jobs import statuses, written
from triton_kernels import DEVICE, N, blocks_of, rand, tl, torch, triton, tuned

import truetune as tt

pytestmark = pytest.mark.usefixtures("kernel_db")


def squaring(reference=lambda x: x @ x):
    return tuned(kernels.square, 16, 32, key=[], reference=reference)


@contextmanager
def deterministic():
    torch._C._set_deterministic_algorithms(True)  # the public switch imports all of Inductor
    try:
        yield
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch._C._set_deterministic_algorithms(False)


MODES = {
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "inference": torch.inference_mode,
    "deterministic": deterministic,
    "default device": lambda: torch.device(DEVICE),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_neither_bends_the_check_nor_is_lost(mode):
    def state():
        return torch.is_autocast_enabled(DEVICE), torch.is_inference_mode_enabled(), torch.empty(0).device.type

    kernel = squaring()
    with MODES[mode]():
        x, before = rand(32, 32), state()
        kernel[blocks_of(32)](torch.empty_like(x), x)
        assert state() == before

    assert statuses(kernel.result, "BLOCK") == {16: "ok", 32: "ok"}


def test_full_garbage_collections_are_rarer_only_while_it_tunes():
    usual, seen = gc.get_threshold(), []
    kernel, x = squaring(lambda x: seen.append(gc.get_threshold()) or x @ x), rand(32, 32)

    kernel[blocks_of(32)](torch.empty_like(x), x)

    assert seen[0][:2] == usual[:2] and seen[0][2] > usual[2] and gc.get_threshold() == usual


def test_a_dispatch_mode_sees_no_more_of_a_first_call_than_of_a_later_one():
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    kernel, x, out, counts = squaring(), rand(32, 32), rand(32, 32), []
    for _ in range(2):
        with Counting() as mode:
            kernel[blocks_of(32)](out, x)
        counts.append(mode.count)

    assert counts[0] == counts[1]


def test_a_reference_that_uses_autograd_leaves_a_checkpoint_alone():
    from torch.utils.checkpoint import checkpoint

    def reference(x):
        weight = torch.zeros_like(x, requires_grad=True)
        return torch.autograd.grad((x.T @ weight * x).sum(), weight)[0]

    def layer(weight):
        kernel[blocks_of(32)](out := torch.empty_like(weight), weight.detach())
        return (out @ weight).sin().sum()

    def gradient():
        weight = rand(32, 32).requires_grad_()
        return torch.autograd.grad(checkpoint(layer, weight, use_reentrant=False), weight)[0]

    kernel = squaring(reference)

    torch.testing.assert_close(gradient(), gradient())


def test_no_random_generator_advances_even_if_the_reference_draws():
    def draws():
        return torch.rand(1).item(), torch.rand(1, device=DEVICE).item(), np.random.rand(), random.random()

    def after(work):
        for seed in torch.manual_seed, np.random.seed, random.seed:
            seed(1)
        work()
        return draws()

    space, x = tt.Space({"BLOCK": [512, 1024], "num_warps": [1, 2]}), rand(N)
    for options in {}, {"reference": lambda x: draws() and x}:
        kernel = tt.autotune(space, [], budget=3, strategy="random", **options)(kernels.faulty)
        assert after(lambda kernel=kernel: kernel[blocks_of(N)](torch.empty_like(x), x, N)) == after(lambda: None)


@triton.jit
def with_descriptors(out, x, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [256, 32], [32, 1], [BLOCK, 32])
    target = tl.make_tensor_descriptor(out, [256, 32], [32, 1], [BLOCK, 32])
    target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"isolate": True}, {"background": True}], ids=str)
def test_descriptors_made_in_a_kernel_get_their_memory_in_a_worker_and_in_the_background(options):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=DEVICE))
    kernel, x, out = tuned(with_descriptors, 16, 64, key=[], **options), rand(256, 32), rand(256, 32) + 1

    kernels.until_tuned(kernel, lambda: kernel[blocks_of(256)](out, x))

    assert statuses(kernel.result, "BLOCK") == {16: "ok", 64: "ok"} and torch.equal(out, x)


RANKS = """
    import json, multiprocessing, os, sys, warnings
    from datetime import timedelta
    from triton_kernels import *
    import torch.distributed as ranks

    def gathered(value):
        ranks.all_gather_object(values := [None, None], value)
        return values

    def call(kernel):
        kernel[blocks_of(N)](out := torch.zeros(N, device=DEVICE), rand(N), N)
        assert torch.equal(out, rand(N))
        return gathered(kernel.best_config.kwargs["BLOCK"])

    def main(rank):
        ranks.init_process_group("gloo", "file://" + os.path.abspath("ranks"), timedelta(seconds=60), 2, rank)
        found, warnings.showwarning = {}, lambda message, *_: said.append(str(message))
        own = timed([{64: 1, 128: 4, 512: 2, 1024: 3}, {64: 1, 128: 1.5, 512: 9, 1024: 3}][rank])

        def averaged(launch, quantiles):
            times = gathered((own["do_bench"](launch, quantiles)[0], kernel_of[0]))
            assert times[0][1] == times[1][1], "the ranks time different configs"
            return (times[0][0] + times[1][0]) / 2

        said, kernel_of = [], [None]
        noting = triton.heuristics({"n": lambda named: kernel_of.__setitem__(0, named["BLOCK"]) or N})(faulty)
        in_order = own["configs"][1:] + own["configs"][:1]
        for name, db in ("one store", "both.db"), ("a pick on one rank", ["both.db", "new.db"][rank]):
            kernel = tt.autotune(in_order, [], do_bench=averaged, db=db)(noting)
            kernel[blocks_of(N)](torch.zeros(N, device=DEVICE), rand(N))
            found[name] = gathered(kernel.best_config.kwargs["BLOCK"])
        for group in None, "world":
            found[f"group {group}"] = call(tt.autotune(in_order, [], do_bench=own["do_bench"], group=group)(faulty))
        said.clear()
        meeting = configs("BLOCK", 512, 1024, pre_hook=lambda named: ranks.barrier())
        lenient = tt.autotune(meeting, [], group="world", strict=False)(faulty)
        found["hook"] = len(set(call(lenient))), "unverified" in said[0]
        found["hook by default"] = call(tt.autotune(meeting, [], group="world")(faulty))
        rank or print(json.dumps(found))

    pair = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(2)]
    [each.start() for each in pair], [each.join() for each in pair]
    sys.exit(any(each.exitcode for each in pair))
"""


@pytest.mark.long
def test_ranks_with_collectives_stay_in_step_and_a_group_takes_one_pick(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a process that has opened the GPU cannot fork
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(Path(__file__).parents[1]), *sys.path]))

    done = subprocess.run([sys.executable, written(tmp_path / "run.py", RANKS)], cwd=tmp_path, capture_output=True)

    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {
        "one store": [128, 128],
        "a pick on one rank": [128, 128],
        "group None": [512, 128],
        "group world": [128, 128],
        "hook": [1, True],
        "hook by default": [512, 512],
    }
