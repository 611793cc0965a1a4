"""A function's hash follows what it calls, so that a stored pick does not outlive an edit to a helper."""

import pytest

from truetune.keys.digest import digest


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
}


@pytest.mark.parametrize("source", JUDGES.values(), ids=JUDGES)
def test_an_edit_behind_a_class_or_a_decorator_changes_the_hash(source):
    def hashed(value):
        names = {"__name__": "a_job"}
        exec(source.replace("EDIT", value), names)
        return digest(names["judge"])

    assert hashed("2") == hashed("2") != hashed("3")
