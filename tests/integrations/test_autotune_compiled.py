"""Under `torch.compile`, only configs that passed run."""

import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
from jobs import statuses, written
from triton_kernels import blocks_of, configs, rand, tl, torch, triton

import truetune as tt

gpu = pytest.mark.gpu
ROWS = 4096


@triton.jit
def doubled(out, x, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    """Is right only for a BLOCK of at least n. A smaller one does less, and so is the fastest."""
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + i
    tl.store(out + at, 2 * tl.load(x + at, i < n), i < n)


def layer_of(kernel, **constants):
    def layer(x):
        out = torch.zeros_like(x)
        kernel[(len(x),)](out, x.sin(), x.shape[1], **constants)
        return out

    return layer


def is_right(layer, n=2048):
    return torch.allclose(layer(x := rand(ROWS, n)), 2 * x.sin(), atol=1e-5)


@pytest.fixture
def fresh(kernel_db, tmp_path, monkeypatch):
    warnings.simplefilter("ignore", tt.TuningWarning)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield


@gpu
@pytest.mark.parametrize("how", ["decorator", "patch_triton", "patch_inductor"])
def test_a_wrong_config_does_not_run_though_it_is_first_and_fastest(fresh, how):
    kernel = (tt if how == "decorator" else triton).autotune(configs("BLOCK", 256, 2048, 4096), ["n"])(doubled)

    with nullcontext() if how == "decorator" else getattr(tt, how)():
        layer = torch.compile(layer_of(kernel, EVEN=True), fullgraph=True)
        assert is_right(layer) and is_right(layer)


@gpu
@pytest.mark.parametrize("options", [{}, {"backend": "aot_eager"}, {"mode": "reduce-overhead"}], ids=str)
def test_heuristics_do_not_hide_a_kernel(fresh, options):
    inner = triton.heuristics({"EVEN": lambda named: named["BLOCK"] > 1000})(doubled)
    kernel = tt.autotune(configs("BLOCK", 256, 2048, 4096), ["n"])(inner)
    layer = torch.compile(layer_of(kernel), fullgraph=True, **options)

    assert all(is_right(layer) for _ in range(4))


@gpu
def test_pruning_does_not_hide_a_kernel(fresh):
    pruning = {"early_config_prune": lambda configs, named, **_: configs[1:]}
    kernel = tt.autotune(configs("BLOCK", 128, 256, 2048, 4096), ["n"], prune_configs_by=pruning)(doubled)

    assert is_right(torch.compile(layer_of(kernel, EVEN=True), fullgraph=True))
    assert statuses(kernel.result, "BLOCK") == {256: "unwritten", 2048: "ok", 4096: "ok"}


@gpu
def test_with_dynamic_shapes_each_kind_of_call_is_checked(fresh):
    kernel = tt.autotune(configs("BLOCK", 8192, 4096, 256), ["n"])(doubled)
    layer = torch.compile(layer_of(kernel, EVEN=True), fullgraph=True, dynamic=True)

    assert is_right(layer, 200) and kernel.best_config.kwargs == {"BLOCK": 256}
    assert is_right(layer, 3000) and is_right(layer, 200)


@triton.jit
def count(total, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + i, i < n, 0)))


@gpu
def test_a_grid_that_follows_a_dynamic_size_and_an_update_in_place_give_one_launchs_work(fresh):
    kernel = tt.autotune(configs("BLOCK", 256, 1024), ["n"])(count)

    @torch.compile(fullgraph=True, dynamic=True)
    def total(x):
        kernel[blocks_of(len(x))](out := torch.zeros(1, device=x.device), x, len(x))
        return out

    assert [total(x).item() for x in (rand(5000).round(), rand(777).round())] == [
        rand(n).round().sum().item() for n in (5000, 777)
    ]
    assert kernel.result.verified == "agreement"


@gpu
def test_a_split_is_an_error(fresh):
    kernel = tt.autotune(configs("BLOCK", 256, 2048), ["n"])(doubled)

    with pytest.raises(tt.TuningError):
        is_right(torch.compile(layer_of(kernel, EVEN=True), fullgraph=True))


@gpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_exported_program_has_a_config_that_holds_for_all_its_shapes(fresh, tmp_path, is_dynamic):
    blocks, n = ((8192, 4096, 256), 200) if is_dynamic else ((256, 2048, 4096), 2048)

    kernel = tt.autotune(configs("BLOCK", *blocks), ["n"])(doubled)

    class Model(torch.nn.Module):
        def forward(self, x):
            out = torch.zeros_like(x)
            kernel[(len(x),)](out, x.sin(), x.shape[1], True)
            return out

    shapes = [{1: torch.export.Dim("n", max=4096)}] if is_dynamic else None
    program = torch.export.export(Model(), (rand(ROWS, n),), dynamic_shapes=shapes, strict=True)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))

    assert is_right(torch._inductor.aoti_load_package(path))
    assert kernel.best_config.kwargs["BLOCK"] == (8192 if is_dynamic else kernel.result.best["BLOCK"])


PROGRAM = """
    import sys
    sys.path[:0] = {folders!r}
    from test_autotune_compiled import *

    if __name__ == "__main__":
        kernel = globals()[sys.argv[1]].autotune(configs("BLOCK", 256, 4096, 2048), ["n"])(doubled)
        layer = layer_of(kernel, EVEN=True)
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        CachingAutotuner.bench = lambda self, launcher, *_, **__: float(launcher.config.kwargs.get("BLOCK", 1))
        print(is_right(layer if sys.argv[2:] else torch.compile(layer, fullgraph=True)), end=" ")
        print(sys.argv[1] == "tt" and kernel.best_config.kwargs["BLOCK"])
"""


@gpu
def test_a_shipped_pick_runs_though_inductors_caches_hold_a_wrong_one(fresh, kernel_db, tmp_path, monkeypatch):
    from stores import run

    here = Path(__file__).parent
    program = written(tmp_path / "program.py", PROGRAM.format(folders=[str(here), str(here.parent)]))

    def output(*arguments):
        done = subprocess.run([sys.executable, program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    tuned = output("tt", "eager")
    assert (output("triton")[0], tuned[0]) == ("False", "True")
    assert run("export", kernel_db, "-o", tmp_path / "picks.json").exit_code == 0
    kernel_db.unlink()
    monkeypatch.setenv("TRUETUNE_TUNE", "0")
    monkeypatch.setenv("TRUETUNE_PICKS", str(tmp_path / "picks.json"))

    assert output("tt") == tuned


def test_torchs_compiler_is_patched_when_it_is_imported_and_no_sooner():
    script = """if True:
        import sys, triton, truetune as tt
        tt.patch_triton()
        assert "torch._inductor.runtime.triton_heuristics" not in sys.modules
        from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        for method in CachingAutotuner.run, TritonHOPifier.call_triton_kernel:
            assert "truetune" in method.__code__.co_filename
    """

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
