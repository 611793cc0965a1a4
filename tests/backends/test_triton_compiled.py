"""Triton's real compiler for sm_90, which needs no GPU: its IR, and whole tunings with torch standing in for launches.

The interpreter cannot share a process with the compiler. So where it is on, one test runs the others in a new process.
"""

import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import triton_kernels as kernels
from jobs import statuses
from triton_kernels import configs, tl, torch, triton, until_tuned

import truetune as tt
from truetune.backends.triton.backend import TritonBackend
from truetune.backends.triton.compiling import AbsentDriver
from truetune.backends.triton.op import TritonOp
from truetune.capture.access import FOREIGN, Access, read_access
from truetune.capture.call import LiveCall
from truetune.capture.case import Stated, case_of
from truetune.core.backend import Device
from truetune.core.config import Config
from truetune.devices.torch.memory import TorchMemory
from truetune.engine.explore.preview import _Assumed
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.precision import read_errors

compiles = pytest.mark.skipif(internals.interpreting() or kernels.DEVICE != "cpu", reason="needs a process of its own")
FLOATS, HALVES = torch.empty(64, 32), torch.empty(64, 32).bfloat16()


@pytest.mark.skipif(not compiles.args[0], reason="this is that process")
def test_all_in_a_process_that_compiles():
    settings = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}

    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=settings, capture_output=True, text=True
    )

    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


class StandIn(AbsentDriver):
    """Has no device. It loads anything, and launches only `faulty` and `increment_all`, as those would run."""

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    )

    def get_active_torch_device(self):
        return torch.device("cpu")

    def launcher_cls(self, source, metadata):
        def launch(blocks, *arguments):
            out, x, n, size = arguments[-4:]
            out[: min(n, blocks * size)] = x[: min(n, blocks * size)] + (size == 64)

        def launch_all(blocks, *arguments):
            for each in arguments[-1]:
                each += 1

        return launch if metadata.name == "faulty" else launch_all


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    if not compiles.args[0]:
        internals.use_driver(StandIn(triton.backends.compiler.GPUTarget("cuda", 90, 32)))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def roles(kernel, *arguments, pointers):
    ir = internals.ir_of(kernel.run(*arguments, grid=(1,), warmup=True))
    access = read_access(ir, pointers)
    return sorted(access.reads), sorted(access.writes), max(read_errors(ir)[:3])


@compiles
def test_the_ir_shows_what_is_read_what_is_written_and_how_coarsely():
    from triton.tools.tensor_descriptor import TensorDescriptor

    f, described = FLOATS, TensorDescriptor.from_tensor(FLOATS, [16, 32])

    assert roles(kernels.add, f, f, None, 9, 16, pointers=2) == ([1], [0], 0)
    assert roles(kernels.increment, f, 9, 16, pointers=1) == ([0], [0], 0)
    assert roles(kernels.through_table, f.long(), 9, 16, pointers=1) == ([FOREIGN, 0], [FOREIGN], 0)
    assert roles(kernels.either_way, f, f.long(), 9, pointers=2) == ([1], [FOREIGN, 0], 0)
    assert roles(kernels.described_double, described, described, 16, pointers=2) == ([1], [0], 0)
    assert roles(kernels.matmul, f, f, f, 16, 32, 16, 1, pointers=3) == ([1, 2], [0], 2**-8)
    assert roles(kernels.matmul, *[HALVES] * 3, 16, 64, 16, 2, pointers=3) == ([0, 1, 2], [0], 2**-3)
    assert roles(kernels.eight_bit_product, f, f, 32, pointers=2) == ([1], [0], 0.5)
    assert roles(kernels.winding, f, f, f, f, 9, internals.version() < (3, 7), pointers=4) == ([0], [1, 2, 3], 0)
    if hasattr(tl, "atomic_load"):
        assert roles(kernels.atomic_copy, f.int(), f.int(), 16, pointers=2) == ([1], [0], 0)


@compiles
def test_a_builder_compiles_a_captured_case_as_the_call_itself_does():
    args, config = (FLOATS.flatten()[1:], FLOATS, None, 9), triton.Config({"BLOCK": 16})  # the first is misaligned
    call = LiveCall.of(kernels.add, args, {"grid": (1,)}, torch.device("cpu"))
    case = case_of(call, Access(), Stated(), TorchMemory(call.device))
    backend = TritonBackend(TritonOp(kernels.add, lambda _: config, call.by_position), "", [case])

    built = backend.build(Config(), case.workload, Device("H100", "9.0"))

    assert pickle.loads(built.code)[0] == kernels.add.run(*args, grid=(1,), warmup=True, BLOCK=16).hash


@compiles
@pytest.mark.parametrize("name", ["n", "BLOCK"], ids=["directly", "through_a_heuristic"])
def test_configs_that_differ_only_at_run_time_are_not_taken_for_one(name):
    kernel = kernels.increment
    if name == "BLOCK":
        kernel = triton.heuristics({"n": lambda given: given["BLOCK"] - 1})(kernel)
    space = tt.Space({"BLOCK": [16]} | ({"n": [7, 9]} if name == "n" else {}))
    job = tt.Job(tt.TritonKernel(kernel, grid=1), space, arguments={"x": tt.InOut(FLOATS)})

    backend = prepare(job, Options(), _Assumed("sm_90"))[0].backend

    assert list(backend.set_up_by()) == [name]


@compiles
def test_ir_that_is_missing_or_unknown_makes_every_pointer_read_and_written():
    ir = internals.ir_of(kernels.add.run(FLOATS, FLOATS, None, 9, 16, grid=(1,), warmup=True))

    for unclear in "", ir.replace("tt.store", "tt.store_in_a_new_way"), ir.replace("tt.func", "tt.function"):
        access = read_access(unclear, 2)
        assert access.reads == access.writes == {0, 1}


@compiles
def test_a_gluon_kernel_has_its_output_among_those_written():
    gluon = pytest.importorskip("triton.experimental.gluon")

    @gluon.jit
    def copy(out, x):
        i = gluon.language.arange(0, 128, layout=gluon.language.BlockedLayout([1], [32], [4], [0]))
        gluon.language.store(out + i, gluon.language.load(x + i))

    reads, writes, _ = roles(copy, FLOATS, FLOATS, pointers=2)

    assert 1 in reads and 0 in writes


@compiles
@pytest.mark.parametrize("how", ["forks", "threads", "binary only", "background"])
def test_configs_compile_apart_and_a_wrong_or_broken_one_is_refused(kernel_db, monkeypatch, how):
    monkeypatch.setattr("truetune.integrations.triton.tuning.usable_cores", lambda: 4)
    monkeypatch.setenv("TRUETUNE_FORK", str(int(how != "threads")))
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", str(int(how == "binary only")))
    hits, x, out = [], torch.randn(512), torch.zeros(512)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    kernel = tt.autotune(configs("BLOCK", 128, 64, 100, 512), [], background=how == "background")
    kernel = kernel(triton.jit(kernels.faulty.fn))

    with pytest.warns(tt.TuningWarning, match="1 wrong|1 build_failed"):
        calls = until_tuned(kernel, lambda: kernel[kernels.blocks_of(512)](out, x, 512))

    assert statuses(kernel.result, "BLOCK") == {128: "ok", 64: "wrong", 100: "build_failed", 512: "ok"}
    assert torch.equal(out, x) and (calls > 1) == (how == "background")
    assert hits.count(False) == {"threads": 3, "background": 1}.get(how, 0)  # the others were compiled in forks


@compiles
def test_constants_that_are_equal_but_differ_each_get_their_own_kernel(kernel_db):
    @triton.jit
    def scaled(x, F: tl.constexpr, G: tl.constexpr):
        tl.store(x, tl.load(x) * F + G)

    def ir(kernel, **constants):
        return internals.ir_of(kernel.run(FLOATS.int(), grid=(1,), warmup=True, **constants))

    by_config = tt.autotune(configs("F", 3.0, 3), [])(scaled)
    by_key = tt.autotune(configs("F", 2, 3), ["G"])(triton.jit(scaled.fn))

    assert "arith.mulf" in ir(by_config, G=5) and "arith.mulf" not in ir(scaled, F=3, G=5)
    assert "arith.addf" in ir(by_key, G=5.0) and "arith.addf" not in ir(by_key, G=5)


@compiles
@pytest.mark.skipif(internals.version() < (3, 8), reason="*args came with Triton 3.8")
def test_further_positional_arguments_are_copied_too(kernel_db):
    kernel = tt.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], [])(kernels.increment_all)
    tensors = [torch.ones(256) for _ in range(3)]

    kernel[(1,)](*tensors)

    assert torch.cat(tensors).unique().tolist() == [2]
    assert [trial.status for trial in kernel.result.trials] == ["ok", "ok"] and kernel.result.checked


@compiles
def test_a_programs_launch_gets_its_picks_binary_and_grid_and_returns_its_own(tmp_path, monkeypatch):
    from truetune.capture.source import source_hash
    from truetune.integrations.programs.calls import JitKernel

    launched, x = [], torch.zeros(1000)
    monkeypatch.setattr(
        StandIn, "launcher_cls", lambda _, source, facts: lambda *all: launched.append((facts.num_warps, *all))
    )
    kernel, known = triton.jit(kernels.add.fn), JitKernel(kernels.add)
    call = known.call((x, x, None), {"BLOCK": 128, "n": 1000}, (8, 1, 1)).name
    pick = {"workload": {"call": call}, "config": {"BLOCK": 512, "num_warps": 8}, "source": source_hash(known.source)}
    job = {"name": "add", "device": "Triton's interpreter", "picks": [pick]}
    (tmp_path / "p.json").write_text(json.dumps({"format": "truetune-picks", "version": 1, "jobs": [job]}))

    with tt.apply(tmp_path / "p.json"):
        returned = [kernel[(8,)](each, each, None, BLOCK=128, n=1000) for each in (x, x, torch.zeros(1001)[1:])]

    assert [(*each[:4], *each[-3:]) for each in launched] == [(8, 2, 1, 1, None, 1000, 512)] * 2 + [
        (4, 8, 1, 1, None, 1000, 128)  # its tensor is aligned in another way
    ]
    assert launched[1][-5] is x and [each.metadata.num_warps for each in returned] == [4] * 3
