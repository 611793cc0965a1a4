"""A function's hash follows what it calls, so that a stored pick does not outlive an edit to a helper."""

from truetune.core.digest import digest


def reference_with(factor):
    names = {}
    exec(f"def right(x): return {factor} * x\ndef reference(x): return right(x)", names)
    return names["reference"]


def test_an_edit_to_a_helper_changes_the_hash_of_its_caller():
    assert digest(reference_with(2)) == digest(reference_with(2)) != digest(reference_with(3))
