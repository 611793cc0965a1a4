"""`tt.Function` on the CPU."""

import ctypes
import functools
import importlib
import json
import os
import subprocess
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from jobs import cli, cli_json, first_is_default, statuses, written
from scripted import spend

import truetune as tt
from truetune.core.paths import cache_folder
from truetune.core.users_code import is_users
from truetune.keys.reach import Reach


def normal(n=256, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((n, 8), np.float32)}


def job_of(function, space=None, setup=None, **options):
    space = first_is_default(space) if isinstance(space, dict) else space
    return tt.Job(tt.Function(function, setup=setup), space, **{"arguments": normal} | options)


def test_a_closure_is_tuned_and_each_fault_gets_its_status():
    gain = 2

    def scale(x, MODE):
        spend(400 if MODE == "slow" else 50)
        if MODE == "hangs":
            time.sleep(60)
        if MODE == "aborts":
            os.abort()
        if MODE == "in place":
            x *= gain
            return x
        return {"off": gain * x + 0.01, "half": (gain * x).astype(np.float16), "short": x[1:], "none": None}.get(
            MODE, gain * x / (MODE != "raises" or int("a"))
        )

    wanted = {"slow": "ok", "fast": "ok", "off": "wrong", "half": "wrong", "short": "wrong", "none": "wrong"}
    wanted |= {"in place": "modified_input", "raises": "launch_failed", "aborts": "crashed", "hangs": "timeout"}

    result = tt.tune(
        job_of(scale, {"MODE": list(wanted)}, reference=lambda x: 2.0 * x.astype(float)), trial_timeout=0.3
    )

    assert statuses(result, "MODE") == wanted
    assert (result.verdict, result.best, result.verified) == ("faster", {"MODE": "fast"}, "reference")
    assert "ValueError" in result.trials[7].detail and "test_function.py, line" in result.trials[7].detail
    assert "float16[256, 8], where float32[256, 8] is expected" in result.trials[3].detail
    assert "other seeds" in result.checked and "a fresh process" in result.checked


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"x": a, "total": [b]}])
@pytest.mark.parametrize("referenced", [True, False])
def test_every_returned_output_is_checked(pack, referenced):
    def both(x, BAD):
        return pack(x + (BAD == 1), x.sum() + (BAD == 2))

    reference = (lambda x: pack(x, x.sum())) if referenced else None

    result = tt.tune(job_of(both, {"BAD": [0, 1, 2]}, reference=reference))

    assert statuses(result, "BAD") == {0: "ok", 1: "wrong", 2: "wrong"}


def test_a_narrow_type_does_not_pass_for_being_first():
    def narrow(x, TYPE):
        return (3 * x).astype(TYPE)

    result = tt.tune(job_of(narrow, tt.Space({"TYPE": ["float16", "float32"]}), reference=lambda x: {"y": 3 * x}))

    assert statuses(result, "TYPE") == {"float16": "wrong", "float32": "ok"}


def test_an_integer_type_that_overflows_does_not_pass_for_being_first():
    def count(x, TYPE):
        return np.isfinite(x).sum(axis=0).astype(TYPE)

    space = tt.Space({"TYPE": ["int8", "bool", "int16"]})
    result = tt.tune(job_of(count, space, reference=lambda x: np.isfinite(x).sum(axis=0)))

    assert statuses(result, "TYPE") == {"int8": "wrong", "bool": "wrong", "int16": "ok"}


def test_arrays_keep_their_strides_and_marked_ones_are_written():
    def arguments():
        x = normal()["x"]
        return {"y": tt.Out(np.empty((8, 512), "f")[:, ::2]), "x": x.T, "row": np.broadcast_to(x[:, 0], (8, 256))}

    def add(y, x, row, STEP):
        assert (y.strides, x.strides, row.strides) == ((2048, 8), (4, 32), (0, 32))
        y[::STEP] = (x + row)[::STEP]
        return y

    result = tt.tune(job_of(add, {"STEP": [1, 2]}, arguments=arguments, reference=lambda x, row: x + row))

    assert statuses(result, "STEP") == {1: "ok", 2: "wrong"}


def test_torch_tensors_arrive_as_given_and_half_precision_inside_is_allowed_for():
    torch = pytest.importorskip("torch")

    def arguments():
        x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
        return {"x": x.T.requires_grad_(), "w": x.bfloat16(), "kind": torch.bfloat16}

    def gradient(x, w, kind, CHUNKS):
        assert (type(x), x.stride(), w.dtype, torch.get_default_dtype()) == (torch.Tensor, (1, 32), kind, torch.float32)
        torch.set_default_dtype(torch.float64)
        parts = zip(x.to(kind).chunk(abs(CHUNKS), 1), w.chunk(abs(CHUNKS)), strict=True)
        y = sum(a @ b for a, b in parts).float() * (1 if CHUNKS > 0 else 1.5)
        return y, torch.autograd.grad(y.sum(), x)[0]

    result = tt.tune(job_of(gradient, {"CHUNKS": [1, 4, -1]}, arguments=arguments))

    assert statuses(result, "CHUNKS") == {1: "ok", 4: "ok", -1: "wrong"}


def test_an_operator_that_a_module_registers_is_there_in_the_worker(tmp_path):
    pytest.importorskip("torch")
    written(
        tmp_path / "operators.py",
        "import torch\n"
        "@torch.library.custom_op('mine::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x",
    )
    written(
        tmp_path / "job.py",
        "import operators, torch, truetune as tt\n"
        "add = torch.ops.aten.add.Tensor\n"
        "op = tt.Function(lambda x: add(torch.ops.mine.twice(x), x) * torch.backends.cudnn.enabled)\n"
        "job = tt.Job(op, arguments={'x': torch.linspace(0, 1, 9)}, reference=lambda x: 3 * x)",
    )

    assert cli_json("tune", "job.py", cwd=tmp_path)["verified"] == "reference"


def test_a_triton_kernel_is_launched_from_a_function():
    pytest.importorskip("torch"), pytest.importorskip("triton")
    import torch
    from triton_kernels import increment

    def plus_one(x, BLOCK):
        y = x.clone()
        increment[(len(x) // BLOCK,)](y, len(x), BLOCK=BLOCK)
        return y

    x = torch.linspace(0, 1, 96, device="cuda" if torch.cuda.is_available() else "cpu")

    result = tt.tune(job_of(plus_one, {"BLOCK": [32, 64, 48]}, arguments={"x": x}, reference=lambda x: x + 1))

    assert [trial.status for trial in result.trials[:2]] == ["ok", "wrong"]
    assert "power of 2" in result.trials[2].detail


def test_setup_is_untimed_and_follows_the_inputs():
    def pad(x, TILE):
        spend(2000)
        return {"padded": np.pad(x, ((0, -len(x) % TILE), (0, 0))), "total": np.zeros(8, "f")}

    def column_sums(padded, total):
        total += padded.sum(0)
        return total

    job = job_of({"plain": lambda x: spend(300) or x.sum(0), "padded": column_sums}, {"TILE": [48, 100]}, pad)
    result = tt.tune(job)

    assert [(*trial.config.values(), trial.status) for trial in result.trials] == [
        ("plain", None, "ok"),
        ("padded", 48, "ok"),
        ("padded", 100, "ok"),
    ]
    assert (result.verdict, result.best["implementation"]) == ("faster", "padded")
    assert result.default_times[""] == pytest.approx(300e-6, rel=0.01)
    assert "rescaled inputs" in result.checked


def test_a_parameter_multiplies_only_the_implementations_that_take_it():
    space = tt.Space({"A": [1, 2], "B": [1, 2]}, where="A == B or A == 1")
    implementations = {"none": lambda x: x, "one": lambda x, A: x, "both": lambda x, A, B: x}

    job = job_of(implementations, space)

    assert [tuple(config.values()) for config in job.space] == [
        ("none", None, None),
        *[("one", 1, None), ("one", 2, None)],
        *[("both", 1, 1), ("both", 1, 2), ("both", 2, 2)],
    ]
    assert job.space.default == {"implementation": "none", "A": None, "B": None}


JOB = """
import functools
import time
import numpy as np
import truetune as tt

@functools.cache
def pause(tile):
    return 2 * pause((2, 4)) if tile is None else {(2, 4): 0.002, (8, 8): 0}[tile]

def tiled(x, TILE):
    import helper
    time.sleep(pause(TILE))
    return helper.double(x)

space = tt.Space({"TILE": [None, (2, 4), (8, 8)]}, default={"TILE": None})
job = tt.Job(tt.Function(tiled), space, arguments={"x": np.linspace(0, 1, 64)})
"""


@pytest.mark.long
def test_a_job_file_with_tuples_is_stored_checked_exported_and_tuned_again_after_an_edit(tmp_path):
    written(tmp_path / "job.py", JOB), written(tmp_path / "helper.py", "def double(x): return 2 * x")

    first, again = (cli_json("tune", "job.py", cwd=tmp_path) for _ in range(2))

    assert first["best"] == again["best"] == {"TILE": [8, 8]}
    assert (first["measured"], again["measured"]) == (3, 0)
    assert cli_json("check", "job.py", cwd=tmp_path)["ok"]
    assert cli("tune", "job.py", "--dry-run", cwd=tmp_path).returncode == 0
    for name in ("picks.py", "picks.h", "trials.csv"):
        assert cli("export", "truetune.db", "-o", name, cwd=tmp_path).returncode == 0
    names = {}
    exec((tmp_path / "picks.py").read_text(), names)
    assert names["pick"]() == {"TILE": (8, 8)}
    assert "#define TILE 8,8" in (tmp_path / "picks.h").read_text()
    assert (
        json.loads(cli("export", "truetune.db", cwd=tmp_path).stdout)["jobs"][0]["picks"][0]["config"] == first["best"]
    )
    written(tmp_path / "helper.py", "def double(x): return x + x + 0")
    assert cli_json("tune", "job.py", cwd=tmp_path)["measured"] == 3


@pytest.mark.parametrize("strategy", ["evolution", "model"])
def test_a_search_takes_tuples_and_none(strategy):
    space = tt.Space({"SHAPE": [(1, 2), (2, 1), (4, 4)], "HINT": [None, 1, 2], "N": range(8)}, where="SHAPE != (2, 1)")

    result = tt.tune(job_of(lambda x, SHAPE, HINT, N: x + 1, space), strategy=strategy, budget=12, seed=0)

    assert {(trial.config["SHAPE"], trial.status) for trial in result.trials} == {((1, 2), "ok"), ((4, 4), "ok")}


EDITS = {
    "a helper's helper": "def inner(): return EDIT\ndef outer(): return inner()\ndef f(x): return outer()",
    "a method": "class A:\n def m(self): return EDIT\nclass B(A): pass\nb = B()\ndef f(x): return b.m()",
    "a static method": "class A:\n @staticmethod\n def m(): return EDIT\ndef f(x): return A.m()",
    "a property": "class A:\n @property\n def m(self): return EDIT\ndef f(x): return A().m",
    "a cached helper": "import functools\n@functools.cache\ndef g(): return EDIT\ndef f(x): return g()",
    "a default": "def f(x, y=EDIT): return y",
    "a table of functions": "table = {'a': lambda: EDIT}\ndef f(x): return table['a']()",
    "a large array": "import numpy as np\nw = np.zeros(9999); w[5000] = EDIT\ndef f(x): return w",
    "a partial": "import functools\nf = functools.partial(lambda x, y: y, y=EDIT)",
    "a file that it reads": "open('k.cu', 'w').write('EDIT')\ndef f(x): return open('k.cu')",
    "a header beside it": "open('k.cu', 'w'); open('k.h', 'w').write('EDIT')\ndef f(x): return open('k.cu')",
    "a variable": "import os\nos.environ['SOME_MODE'] = 'EDIT'\ndef f(x): return os.getenv('SOME_MODE')",
    "a late import": "open('a1.py', 'w').write('import b1'); open('b1.py', 'w').write('EDIT')\ndef f(x): import a1",
    "a module's weights": "import torch\nf = torch.nn.Linear(4, 4, bias=False); f.weight.data.fill_(EDIT)",
    "a heuristic": "import triton_kernels as k, triton\nf = triton.heuristics({'a': lambda _: EDIT})(k.increment)",
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_fingerprint_changes_with(edit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path), monkeypatch.setenv("SOME_MODE", "")
    for library in ("torch", "triton"):
        library in EDITS[edit] and pytest.importorskip(library)

    def fingerprint(value, padding=""):
        names = {"__name__": "__main__"}
        exec(compile(padding + EDITS[edit].replace("EDIT", value), "cell", "exec"), names)
        importlib.invalidate_caches()
        return Reach(names["f"]).fingerprint

    assert fingerprint("1") == fingerprint("1", "unrelated = 5\n") != fingerprint("2")


def test_only_a_function_that_may_compile_needs_builders():
    torch = pytest.importorskip("torch")
    from torch.utils.cpp_extension import load

    functions = lambda x: torch.sin(x) + np.pi, lambda x: load("k", []), lambda x: torch.compile(abs)(x)

    assert [Reach(each).may_compile for each in functions] == [False, True, True]


def test_a_library_that_the_function_holds_goes_with_it(tmp_path):
    source = written(tmp_path / "k.c", "float twice(float x) { return 2 * x; }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "k.so"], check=True)
    library = ctypes.CDLL(str(tmp_path / "k.so"))
    library.twice.argtypes, library.twice.restype = [ctypes.c_float], ctypes.c_float

    result = tt.tune(job_of(lambda x: np.float32(library.twice(x[0, 0])), reference=lambda x: 2 * x[0, 0]))

    assert (result.verdict, result.verified) == ("keep_default", "reference")


def test_builders_compile_ahead_and_compiling_is_no_timeout(tmp_path):
    def compiled(x, V):
        if not (done := tmp_path / str(V)).exists():
            subprocess.run(["sleep", "4" if V == 2 else "0"])
            done.write_text(str(os.nice(0)))
        return x + 1

    result = tt.tune(job_of(compiled, {"V": [0, 1, 2]}), trial_timeout=0.2)

    assert set(statuses(result, "V").values()) == {"ok"}
    assert all(int((tmp_path / name).read_text()) > os.nice(0) for name in "012")  # builders run at a lower priority


def test_on_a_gpu_builders_compile_the_defaults_later_workloads_while_it_is_checked_on_the_first(tmp_path):
    class AsOnGpu(tt.Function):
        def backend(self, job, cases):
            made = super().backend(job, cases)
            building = replace(made.traits.building, gives="a warm cache", opens_gpu=True)
            made.traits = replace(made.traits, building=building)
            return made

    def twice(x, n, V):
        if not x.any():  # as in a builder
            (tmp_path / f"built {V} {n}").touch()
        while x.any() and len(list(tmp_path.glob("built 0 *"))) < 2:
            time.sleep(0.01)
        return 2 * x

    space, arguments = tt.Space({"V": [0, 1]}, default={"V": 0}), lambda n: {"x": np.arange(n, dtype=float)}
    result = tt.tune(tt.Job(AsOnGpu(twice), space, workloads={"n": [8, 9, 10]}, arguments=arguments), jobs=2)

    assert result.trials[0].status == "ok"
    assert sorted(each.name for each in tmp_path.glob("built 0 *")) == ["built 0 10", "built 0 9"]


def test_what_numba_compiles_in_a_builder_is_kept_on_disk():
    numba = pytest.importorskip("numba")

    @functools.cache
    def compiled(step):
        return numba.njit(lambda values: values[::step].sum())

    result = tt.tune(job_of(lambda x, STEP: compiled(STEP)(x), {"STEP": [1, 2, 3]}))

    assert statuses(result, "STEP") == {1: "ok", 2: "wrong", 3: "wrong"}
    assert len(list((cache_folder() / "numba").rglob("*.nbc"))) >= 3


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tt.Function(3), "takes functions, not an int"),
        (lambda: tt.Function({}), "takes a function, or a dictionary"),
        (lambda: job_of(lambda x, TIEL: x, {"TILE": [1]}), "takes TIEL, which is not given. Did you mean TILE?"),
        (lambda: job_of(lambda x: x, {"x": [1]}), "x is both a parameter and an argument"),
        (lambda: job_of(lambda x: LOCK), "cannot be sent to a worker"),
        (lambda: job_of(lambda x, y: x, setup=lambda: 3), "setup must return a dictionary"),
        (lambda: job_of(lambda x: x, arguments={"x": np.ones(4)[::-1]}), "x has a stride that is negative"),
        (lambda: job_of(lambda x: x, reference=lambda x: None), "reference returns nothing"),
        (lambda: job_of(lambda x: x, tolerance={"y": 1}), "tolerance names y, which is not an output"),
        (lambda: job_of({"a": abs}, {"implementation": ["b"]}), "names the implementation 'b'"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(tt.InputError, match=message):
        tt.tune(make())


def test_a_users_file_beside_installed_packages_is_still_the_users(tmp_path, monkeypatch):
    written(tmp_path / "lib-1.dist-info/RECORD", "lib/__init__.py,,\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)

    files = "lib/ops.py", "single.py", "kernel.py", "library/ops.py"

    assert [is_users(str(tmp_path / each)) for each in files] == [False, False, True, True]
