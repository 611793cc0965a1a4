"""Every value that was tuned finds its own config, and a macro means what it meant in the tuning."""

import enum
import runpy
import subprocess

import numpy as np
import pytest
from jobs import written
from stores import add_job, run

from truetune.ship.picks import read_picks

Mode = enum.Enum("Mode", ["A", "B"])
Letter = enum.Enum("Letter", {"A": "a", "B": "b"}, type=str)


def export(tmp_path, name, values, winners=(1, 2)):
    """Export a job whose default is V=0, and in which each value of the axis `kind` has its own winner."""
    rows = [({"V": 0}, [2.0, 2.0]), ({"V": winners[0]}, [1.0, 3.0]), ({"V": winners[1]}, [3.0, 1.0])]
    rows.append(({"V": 9}, [1.2, 1.2]))
    db = add_job(tmp_path / "t.db", rows, [{"kind": value, "kind_0": 1} for value in values])
    return run("export", db, "-o", tmp_path / name)


def module(tmp_path, values):
    assert export(tmp_path, "picks.py", values).exit_code == 0
    pick = runpy.run_path(tmp_path / "picks.py")["pick"]
    return lambda value: pick(kind=value, kind_0=1)["V"]


def printed(tmp_path, expression, *flags):
    source = (
        f'#include <stdio.h>\n#include "picks.h"\nint main(void) {{ int n = 3; printf("%d", (int)({expression})); }}'
    )
    subprocess.run(["cc", *flags, written(tmp_path / "main.c", source), "-o", tmp_path / "main"], check=True)
    return int(subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    "values",
    [
        [(64, 64), (64, 128)],
        [[1], [2]],
        [(64,), (64, 64)],
        [(), 4],
        [(8, np.float32), (8, np.float64)],
        [((1, 2), "a"), ((1, 3), "a")],
        [(np.int64(1), 0.5), (np.int64(2), 0.5)],
        [np.float32, np.float64],
        [np.dtype("int8"), np.dtype("uint8")],
        [int, float],
        [np.sin, np.cos],
        [None, 4],
        ["1", "2"],
        [{"m": 1}, {"m": np.int8}],
        list(Mode),
        list(Letter),
    ],
    ids=lambda values: "-".join(type(value).__name__ for value in values),
)
def test_the_module_finds_the_winner_of_each_value(tmp_path, values):
    assert list(map(module(tmp_path, values), values)) == [1, 2]


def test_a_type_may_be_given_as_a_dtype_or_by_name_and_another_gets_the_fallback(tmp_path):
    pick = module(tmp_path, [np.float32, np.float64])

    assert [pick(np.zeros(1).dtype), pick("float32"), pick(np.int8)] == [2, 1, 0]


def test_a_tuple_that_the_triton_decorator_stored_as_text_is_found(tmp_path):
    assert module(tmp_path, ["(1, 2)", "(1, 3)"])((1, 3)) == 2


def test_a_shape_goes_to_the_nearest_one_tuned_and_one_of_another_length_is_an_error(tmp_path):
    pick = module(tmp_path, [(64, 64), (64, 1024)])

    assert [pick([64, 100]), pick((32, 900))] == [1, 2]
    with pytest.raises(ValueError, match="unpack"):
        pick((64, 64, 64))


@pytest.mark.parametrize(
    ("values", "arguments"),
    [
        ([(64, 64), (64, 128)], "64, 128"),
        ([(8, np.float32), (8, np.float64)], '8, "float64"'),
        ([(64,), (64, 64)], '"[64, 64]"'),
        ([np.float32, np.float64], '"float64"'),
    ],
)
def test_the_header_finds_the_winner(tmp_path, values, arguments):
    export(tmp_path, "picks.h", values)

    assert printed(tmp_path, f"k_V[k_pick({arguments}, 1)]") == 2


def test_json_holds_tuples_as_lists_and_types_by_name(tmp_path):
    export(tmp_path, "picks.json", [(8, np.float32), (8, np.float64)])

    picks = [(each.workload["kind"], each.config["V"]) for each in read_picks(tmp_path / "picks.json")]

    assert picks == [([8, "float32"], 1), ([8, "float64"], 2)]


def test_an_object_that_no_caller_could_match_is_refused(tmp_path):
    done = export(tmp_path, "picks.py", [object(), object()])

    assert (done.exit_code, (tmp_path / "picks.py").exists()) == (2, False)
    assert "the axis kind of k has the value <object object at" in done.stderr


@pytest.mark.parametrize(
    ("code", "value"),
    [("(n < 0)", 0), ("n / 2 ? 7 : !n", 7), ("(n % 2) | 4", 5), ('sizeof "a\\"b"', 4), ("'a'", 97), ("n /* x */", 3)],
)
def test_a_macro_in_the_header_is_the_code_that_was_tuned(tmp_path, code, value):
    export(tmp_path, "picks.h", [1, 2], winners=(code, "0"))

    assert printed(tmp_path, "V", "-DK_CONFIG=1") == value


@pytest.mark.parametrize("text", ["a\nb", "a /* b", "it's", "a\\", '"a', "a ??/"])
def test_text_that_is_no_macro_body_becomes_a_string(tmp_path, text):
    export(tmp_path, "picks.h", [1, 2], winners=(text, "0"))

    assert printed(tmp_path, "sizeof V", "-DK_CONFIG=1") == len(text) + 1


@pytest.mark.parametrize("other", [{"n": 1, "k": 2}, {"m": 1}])
def test_a_table_of_workloads_with_different_axes_is_refused(tmp_path, other):
    db = add_job(tmp_path / "t.db", [({"V": 0}, [1.0, 2.0]), ({"V": 1}, [2.0, 1.0])], [{"n": 1}, other])

    done = run("export", db, "--format", "table", "-o", tmp_path / "table.json")

    assert (done.exit_code, "differ in their axes" in done.stderr) == (2, True)
