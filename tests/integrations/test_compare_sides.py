"""What one side of a comparison sets, patches or imports holds for it, and never for the other."""

import json
import os
import random
import sys

import numpy as np
import pytest
from jobs import written
from stores import run

import truetune as tt

X = {"x": np.random.default_rng(0).standard_normal(64)}
ARGUMENTS = "import numpy as np\ndef arguments(): return {'x': np.linspace(-1, 1, 64)}\n"


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """Write files and run the command on them. It gives the exit status, and the verdict's detail or the error."""
    monkeypatch.chdir(tmp_path)

    def compared(files, *words):
        for name, text in files.items():
            written(tmp_path / name, text)
        done = run("compare", *words, "--json")
        return done.exit_code, json.loads(done.stdout)["trials"][-1]["detail"] if done.stdout else done.stderr

    yield compared
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("source", "factor"),
    [
        ("from parts import scaled\ndef f(x): return scaled(x)", 2),
        ("def f(x):\n    import parts\n    return parts.scaled(x)", 3),
        ("import sys\nsys.path.insert(0, __file__[:-6] + 'more')\nfrom far import FACTOR\nf = lambda x: FACTOR * x", 3),
    ],
    ids=["at the top", "inside the function", "from a path that it adds"],
)
def test_each_of_two_checkouts_gets_its_own_modules(compared, source, factor):
    files = {}
    for folder, each in ("main", 2), ("branch", factor):
        files[f"{folder}/ops.py"] = ARGUMENTS + source
        files[f"{folder}/parts.py"] = "from plain.factors import FACTOR\ndef scaled(x): return FACTOR * x"
        files[f"{folder}/plain/factors.py"] = files[f"{folder}/more/far.py"] = f"FACTOR = {each}"

    status, said = compared(files, "main/ops.py:f", "branch/ops.py:f")

    assert (status, "differ" in said) == ((0, False) if factor == 2 else (1, True)), said


def test_a_file_in_a_package_gets_its_own_checkout_though_the_other_is_on_the_path(compared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "branch")
    files = {}
    for folder, factor in ("main", 2), ("branch", 3):
        files[f"{folder}/pack/__init__.py"], files[f"{folder}/pack/factors.py"] = "", f"FACTOR = {factor}"
        files[f"{folder}/pack/ops.py"] = f"{ARGUMENTS}from .factors import FACTOR\ndef f(x): return FACTOR * x"

    status, said = compared(files, "main/pack/ops.py:f", "branch/pack/ops.py:f")

    assert status == 1 and "differ" in said, said


def test_what_a_file_or_its_helper_changes_holds_for_that_file_alone(compared):
    seen = "(os.getenv('SIDE'), np.sinc(0), np.polynomial.Chebyshev([1]).degree(), hasattr(np, 'helped'))"
    start = f"import os\n{ARGUMENTS}"
    body = f"\ndef f(x):\n    assert {seen} == %r, {seen}\n    return 2 * x"
    files = {
        "helper.py": "import numpy\nnumpy.helped = True",
        "old.py": f"{start}import helper\nos.environ['SIDE'] = 'old'\nnp.sinc = np.sin" + body % (("old", 0, 0, True),),
        "new.py": f"{start}import helper\nnp.polynomial.Chebyshev.degree = lambda _: 7" + body % ((None, 1, 7, True),),
        "exact.py": start + body % ((None, 1, 0, False),),
    }

    assert compared(files, "old.py:f", "new.py:f", "--reference", "exact.py:f") == (0, "")
    assert ("SIDE" in os.environ, np.sinc(0), hasattr(np, "helped")) == (False, 1, False)


def test_what_a_call_changes_stays_for_its_later_calls_and_reaches_no_other_function():
    def plain(x):
        assert np.sort.__name__ == "sort" and "SORTS" not in os.environ
        return np.sort(x)

    def patching(x, calls=[]):  # noqa: B006
        if not calls:
            np.sort, os.environ["SORTS"] = lambda x: x[np.argsort(x)], "1"
        calls.append(None)
        assert np.sort.__name__ == "<lambda>" and os.environ["SORTS"]
        return np.sort(x)

    result = tt.compare(plain, patching, arguments=lambda seed: {"x": X["x"] + seed}, reference=plain)

    assert [trial.status for trial in result.trials] == ["ok", "ok"], result.trials[1].detail


def test_the_same_draws_from_numpy_and_python_pass_against_a_reference():
    def dropout(x):
        return x * (np.random.rand(len(x)) > 0.5) * random.random()

    def selected(x):
        return np.where(np.random.rand(len(x)) > 0.5, x * random.random(), 0)

    result = tt.compare(dropout, selected, arguments=X, reference=selected)

    assert (result.trials[1].status, result.verified) == ("ok", "reference"), result.trials[1].detail


def test_two_sides_that_agree_are_not_verified_against_a_reference_that_does_not():
    with pytest.raises(tt.InputError, match=r"old fails against the reference \(wrong\)"):
        tt.compare(lambda x: 2 * x, lambda x: x + x, arguments=X, reference=lambda x: 3 * x)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--tolerance 0,1e-3", 0, ""),
        ("--tolerance 1,2,3", 2, "RTOL,ATOL"),
        ("--reference ops.py", 2, "ops.py:function"),
        ("--precision fp8", 2, "fp32, fp16 or bf16"),
        ("--eval", 2, "KernelBench's form"),
    ],
)
def test_the_flags(compared, words, status, said):
    source = f"{ARGUMENTS}def old(x): return 2 * x\ndef new(x): return 2 * x + 1e-5 * np.cos(99 * x)"

    found = compared({"ops.py": source}, "ops.py:old", "ops.py:new", *words.split())

    assert found[0] == status and said in found[1], found


@pytest.mark.gpu
def test_the_same_draws_from_cupy_pass():
    cupy = pytest.importorskip("cupy")

    result = tt.compare(
        lambda x: x * (cupy.random.rand(len(x)) > 0.5),
        lambda x: cupy.where(cupy.random.rand(len(x)) > 0.5, x, 0),
        arguments={"x": cupy.asarray(X["x"])},
    )

    assert result.trials[1].status == "ok", result.trials[1].detail
