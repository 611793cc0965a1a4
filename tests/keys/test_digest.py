"""A function's hash follows what it calls, so that a stored pick does not outlive an edit to a helper."""

from dataclasses import make_dataclass
from typing import NamedTuple

import numpy as np
import pytest
from jobs import cli_json, job_file, written

from truetune.core.arguments import Role, Tolerance
from truetune.keys import arrays
from truetune.keys.digest import digest
from truetune.keys.reach import Reach


def reference_with(factor):
    names = {}
    exec(f"def right(x): return {factor} * x\ndef reference(x): return right(x)", names)
    return names["reference"]


def test_an_edit_to_a_helper_changes_the_hash_of_its_caller():
    assert digest(reference_with(2)) == digest(reference_with(2)) != digest(reference_with(3))


JUDGES = {
    "class attribute": "class Limits:\n  MOST = EDIT\ndef judge(x): return x < Limits.MOST",
    "inherited attribute": "class A:\n  MOST = EDIT\nclass B(A): pass\nb = B()\ndef judge(x): return x < b.MOST",
    "static method": "class A:\n  @staticmethod\n  def most(): return EDIT\ndef judge(x): return x < A.most()",
    "property": "class A:\n  @property\n  def most(self): return EDIT\ndef judge(x): return x < A().most",
    "installed decorator": "import numpy\n@numpy.errstate(all='ignore')\ndef judge(x): return x < EDIT",
    "own repr": "class A:\n  def __repr__(self): return 'A'\n  def __call__(self): return EDIT\njudge = A()",
    "function attribute": "def judge(x): return x < judge.most\njudge.most = EDIT",
    "named partial": "from functools import *\ndef f(x, most): return x < most\n"
    "judge = update_wrapper(partial(f, most=EDIT), f)",
    "partial under an installed decorator": "import functools, numpy\ndef f(x, most): return x < most\n"
    "judge = numpy.errstate(all='ignore')(functools.partial(f, most=EDIT))",
    "method under an installed decorator": "import numpy\nclass A:\n  def f(self, x): return x < EDIT\n"
    "judge = numpy.errstate(all='ignore')(A().f)",
    "own decorator class": "import functools\nclass Most:\n  def __call__(self, x): return x < self.most\n"
    "judge = functools.update_wrapper(Most(), abs)\njudge.most = EDIT",
    "own cache key": "class A:\n  def cache_key(self): pass\njudge = A()\njudge.most = EDIT",
}


@pytest.mark.parametrize("source", JUDGES.values(), ids=JUDGES)
def test_an_edit_behind_a_class_or_a_decorator_changes_the_hash(source):
    def hashed(value):
        names = {"__name__": "a_job"}
        exec(source.replace("EDIT", value), names)
        return digest(names["judge"])

    assert hashed("2") == hashed("2") != hashed("3")


CONSTANTS = {
    "torch's dtype": "import torch\nC = [torch.half, torch.float][EDIT]",
    "NumPy's dtype": "import numpy\nC = numpy.dtype(['<f4', '>f4'][EDIT])",
    "NumPy's scalar": "import numpy\nC = numpy.float32(EDIT)",
    "Triton's dtype": "import triton.language as tl\nC = [tl.float16, tl.float32][EDIT]",
    "constexpr": "import triton.language as tl\nC = tl.constexpr(EDIT)",
    "enum's member": "import enum\nC = enum.Enum('Mode', 'A B')(1 + EDIT)",
    "enum's value": "import enum\nclass Mode(enum.IntEnum):\n  A = EDIT\nC = Mode",
    "named tuple": "import collections\nC = collections.namedtuple('Limits', 'most')(EDIT)",
    "frozen dataclass": "import dataclasses\nC = dataclasses.make_dataclass('Limits', ['most'], frozen=True)(EDIT)",
    "frozen set": "C = frozenset([EDIT])",
    "slice": "C = slice(EDIT)",
}


@pytest.mark.parametrize("source", CONSTANTS.values(), ids=CONSTANTS)
def test_an_edit_to_a_constant_counts_where_a_programs_state_does_not(source):
    if "torch" in source or "triton" in source:
        pytest.importorskip("triton_kernels")

    def hashed(value, calls):
        names = {"__name__": "a_job", "calls": calls}
        exec(source.replace("EDIT", value) + "\ndef reference(): return C, calls", names)
        return Reach(names["reference"], with_state=False).fingerprint

    assert hashed("0", []) == hashed("0", [1]) != hashed("1", [])


def test_a_wrong_config_is_tried_again_once_a_tolerance_that_compare_imports_is_loosened(tmp_path):
    source = "void twice(float *y, const float *x, int n) { for (int i = 0; i < n; i++) y[i] = 2 * x[i] + OFF * .01f; }"
    written(tmp_path / "k.c", source)
    job_file(
        tmp_path,
        """
        def close(actual, expected):
            from limits import MOST
            return bool(abs(actual - expected).max() <= MOST)
        job = doubling_job(tt.CKernel("k.c", "twice"), {"OFF": [0, 1]}, compare=close)""",
    )

    def status_with(most):
        written(tmp_path / "limits.py", f"MOST = {most}")
        trials = cli_json("tune", "job.py", cwd=tmp_path)["trials"]
        return next(each["status"] for each in trials if each["config"] == {"OFF": 1})

    assert [status_with(0.001), status_with(0.05)] == ["wrong", "ok"]


def test_plain_data_keeps_the_hash_that_exported_picks_hold():
    data = [("a", None), {"n": (1, 2.5, True)}], b"bytes", frozenset({1, "x"}), ..., range(3)

    assert digest(*data) == "4abae013a0b685bc31db23492c1a83f3"


def test_values_that_a_kernel_could_tell_apart_differ():
    values = [1, 1.0, True, "1", b"1", (1,), ((1,),), {"a": 1}, np.int32(1), np.int64(1), np.ones(1), np.ones((1, 1))]

    assert len(set(map(digest, values))) == len(values)


def test_our_records_count_by_their_fields_and_not_by_their_class():
    class Renamed(NamedTuple):
        rtol: float
        atol: float

    other = make_dataclass("Tolerance", ["rtol", "floor"])
    Renamed.__module__ = other.__module__ = "truetune.elsewhere"

    assert digest(Tolerance(1.0, 2.0)) == digest(Renamed(1.0, 2.0)) != digest(Tolerance(1.0, 3.0))
    assert digest(Tolerance(1.0, 2.0)) != digest(other(1.0, 2.0))
    assert digest(Role.IN) != digest(Role.OUT)


def test_plain_text_is_not_taken_for_a_file_or_a_variable(tmp_path, monkeypatch):
    def hashed(value):
        written(tmp_path / "k.c", value)
        monkeypatch.setenv("TILE", value)
        return digest({"TILE": str(tmp_path / "k.c")})

    assert hashed("1") == hashed("2")


def test_a_list_may_hold_itself():
    def ring(value):
        items = [value]
        items.append(items)
        return items

    assert digest(ring(1)) == digest(ring(1)) != digest(ring(2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
def test_a_tensor_counts_by_every_value_wherever_it_lies(device, dtype):
    torch = pytest.importorskip("torch")
    weights = torch.zeros(9999, 2, dtype=getattr(torch, dtype), device=device)[:, 1]
    before = digest(weights)

    assert before == digest(weights.clone())
    weights[5000] = 1
    assert digest(weights) != before


def test_the_checksum_for_gpus_sees_each_bit_and_the_order(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(arrays, "_PART", 2)
    data = torch.arange(36, dtype=torch.uint8)[1:]
    flipped = [data ^ (torch.arange(35) == at).to(torch.uint8) << bit for at in range(35) for bit in range(8)]
    variants = [data, torch.cat([data[8:16], data[:8], data[16:]]), *flipped]

    assert len(set(map(arrays.checksum, variants))) == len(variants)
    assert arrays.checksum(data) == arrays.checksum(data.clone())


def test_without_state_an_edit_counts_and_what_a_program_has_gathered_does_not():
    def hashed(factor, calls):
        names = {"__name__": "a_job", "calls": calls, "weights": np.array(calls)}
        exec(f"def right(x): return {factor} * x\ndef reference(x): return calls.append(weights), right(x)", names)
        return Reach(names["reference"], with_state=False).fingerprint

    assert hashed(2, []) == hashed(2, [1]) != hashed(3, [])
