import itertools
import os
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truetune as tt

TILES = {"TILE": [8, 12], "UNROLL": range(1, 5)}
RULES = {
    "A % 2 == 0 or C > 1": lambda A, B, C, D: A % 2 == 0 or C > 1,
    "A < D <= B": lambda A, B, C, D: A < D <= B,
    "B != 0 and C % B == 0": lambda A, B, C, D: B != 0 and C % B == 0,
    "A + B + C + D < 9": lambda A, B, C, D: A + B + C + D < 9,
    "D != 2": lambda A, B, C, D: D != 2,
}
VALUES = st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True)


@given(st.fixed_dictionaries(dict.fromkeys("ABCD", VALUES)), st.lists(st.sampled_from(list(RULES)), unique=True))
def test_a_space_holds_just_the_combinations_that_keep_its_rules(parameters, where):
    every = [dict(zip(parameters, values, strict=True)) for values in itertools.product(*parameters.values())]
    kept = [config for config in every if all(RULES[rule](**config) for rule in where)]
    if not kept:
        with pytest.raises(tt.InputError, match="empty"):
            tt.Space(parameters, where)
        return

    space = tt.Space(parameters, where)

    assert list(space) == kept == [config for config in every if config in space]
    assert space.size == len(kept)
    assert all(space.position(a) < space.position(b) for a, b in itertools.pairwise(kept))


def test_a_space_with_no_parameters_has_one_config():
    assert (list(tt.Space({})), tt.Space({}).size, tt.Space({}, default={}).default) == ([{}], 1, {})


def test_numpy_values_become_plain_ones():
    space = tt.Space({"A": np.arange(2), "B": [np.float32(0.1)], "C": np.array([True]), "D": np.array(["x"])})

    assert next(iter(space)).key == '{"A": 0, "B": 0.1, "C": true, "D": "x"}'


def test_the_default_takes_the_spelling_and_order_of_the_space():
    assert tt.Space(TILES, default={"UNROLL": 2.0, "TILE": np.int8(8)}).default.label == "TILE=8 UNROLL=2"


def test_a_huge_range_is_never_written_out():
    space = tt.Space({"A": range(10**18), "B": range(1000)}, default={"A": 10**17, "B": 1})

    assert space.size == 10**21
    assert {"A": 0.5, "B": 1} not in space
    assert space.position(space.default) == (10**17, 1)


def test_iteration_jumps_over_parameters_that_have_no_part_in_a_dead_end():
    space = tt.Space({f"P{i}": range(10) for i in range(21)}, "P0 > P20 + 7")

    assert list(next(iter(space)).values()) == [8] + [0] * 20
    assert space.size == 3 * 10**19


def test_a_rule_may_rely_on_another_to_guard_it():
    space = tt.Space({"A": [4], "B": [0, 2], "C": [1]}, ["A % B == 0", "B * C > 0"])

    assert list(space) == [{"A": 4, "B": 2, "C": 1}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "takes a dictionary"),
        (({"A": []},), "A has no values"),
        (({"A": range(0)},), "A has no values"),
        (({"A": range(10**30)},), "larger step"),
        (({"A": "abc"},), "A needs a list"),
        (({"A": 4},), "A needs a list"),
        (({"A": np.array(4)},), "A needs a list"),
        (({3: [1]},), "name must be a string"),
        (({"A": [1, 2, 1]},), "A repeats a value"),
        (({"A": [1, True]},), "1 and True"),
        (({"A": [float("nan")]},), "finite"),
        (({"A": [[1, 2]]},), "a list"),
        (({"A": [(1, b"2")]},), "a bytes"),
        ((TILES, "TILE % UNROL == 0"), "Did you mean UNROLL"),
        ((TILES, lambda TIL: True), "Did you mean TILE"),
        ((TILES, [True]), "a rule must be"),
        ((TILES, "1 > 2"), "empty"),
        ((TILES, "TILE < UNROLL"), 'empty: no config keeps the rule "TILE < UNROLL"'),
        ((TILES, "TILE % (UNROLL - 3) == 0"), r"UNROLL - 3.*TILE=8 UNROLL=3: ZeroDivisionError"),
        ((TILES, lambda UNROLL: 1 / (UNROLL - 3)), r"test_space.py.*UNROLL=3: ZeroDivisionError"),
        ((TILES, (), {"TILE": 8}), "leaves out UNROLL"),
        ((TILES, (), {"TILE": 8, "UNROL": 1}), "Did you mean UNROLL"),
        ((TILES, (), {"TILE": 9, "UNROLL": 1}), r"TILE=9, which is not among its values \(8, 12\)"),
        ((TILES, "TILE % UNROLL == 0", {"TILE": 8, "UNROLL": 3}), 'breaks the rule "TILE % UNROLL == 0"'),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(arguments, message):
    with pytest.raises(tt.InputError, match=message):
        tt.Space(*arguments)


def test_a_listed_space_keeps_its_order_and_allows_none():
    configs = [{"A": 2, "B": None}, {"A": 1, "B": 3}, {"B": 3, "A": 2}]

    space = tt.Space.of([*configs, configs[0]], default=configs[0])

    assert (list(space), space.size, space.default) == (configs, 3, configs[0])
    assert space.position(configs[0]) < space.position(configs[1]) < space.position(configs[2])
    assert {"A": 1, "B": None} not in space


@pytest.mark.parametrize(
    ("configs", "default", "message"),
    [
        ([], None, "empty"),
        ([{"A": 1}, {"A": 1, "B": 2}], None, "do not both set B"),
        ([{"A": 1, "B": 1}, {"A": 2, "B": 2}], {"A": 1, "B": 2}, "not among the listed"),
    ],
)
def test_a_bad_list_of_configs_is_refused(configs, default, message):
    with pytest.raises(tt.InputError, match=message):
        tt.Space.of(configs, default)


@pytest.mark.parametrize(
    "space", [tt.Space(TILES, ["TILE > UNROLL and TILE > 1", lambda UNROLL: UNROLL != 2]), tt.Space.of([{"A": None}])]
)
def test_a_space_survives_pickling(space):
    copy = cloudpickle.loads(cloudpickle.dumps(space))

    assert (list(copy), copy.fingerprint()) == (list(space), space.fingerprint())


def test_the_fingerprint_changes_with_values_and_rules():
    spaces = [tt.Space(TILES), tt.Space(TILES, "TILE > 8"), tt.Space({"TILE": [8]}), tt.Space.of([{"TILE": 9}])]

    assert len({space.fingerprint() for space in spaces}) == 4


@pytest.mark.parametrize(
    "count, allows",
    [
        (100, lambda A, B, limit: limit > A + B),  # two more of 10,000 configs
        (100, lambda A, B, limit: limit % 2 == A % 2),  # as many configs, but others
        (100_000, lambda A, B, limit: limit * 50_000 > A + B),  # too many to count
    ],
)
def test_the_fingerprint_follows_what_a_function_allows(monkeypatch, count, allows):
    def fingerprint(limit):
        monkeypatch.setenv("LIMIT", limit)
        values = {"A": range(count), "B": range(count)}
        return tt.Space(values, lambda A, B: allows(A, B, int(os.environ["LIMIT"]))).fingerprint()

    assert fingerprint("1") == fingerprint("1") != fingerprint("2")


def test_a_small_space_is_searched_without_loading_scipy():
    code = """
import sys, truetune as tt
from truetune.search.strategy import SearchContext
from truetune.search import strategy_named
asked = strategy_named("auto")(SearchContext(tt.Space({"A": range(20), "B": range(20)}, "A <= B"))).ask(999)
print(len(asked), "scipy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "210 False\n"


def test_a_set_in_a_rule_holds_each_value_once():
    space = tt.Space({"A": [1, 2], "B": [1, 2]}, where="len({A, B}) == 2")

    assert list(space) == [{"A": 1, "B": 2}, {"A": 2, "B": 1}]
