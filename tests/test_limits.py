"""Absurd input is refused at once and in plain words, under the limits that the manual states."""

import gzip
import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import written
from stores import run

import truetune as tt
from truetune.cases import libraries, returned
from truetune.core import workload
from truetune.formats import files, recorded, t1_arguments
from truetune.space import expression, space, values
from truetune.workers.programs import run_program

RED, CLIPBOARD = "\x1b[31m", "\x1b]52;c;Zm9v\a"


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()

    for module in files, recorded, t1_arguments, expression, space, values, returned, libraries, workload:
        for name, limit in vars(module).items():
            if name.startswith("MAX_"):
                spellings = (
                    f"{limit:,}",
                    f"{limit / 2**20:g} MiB",
                    f"{limit / 2**30:g} GiB",
                    f"2^{limit.bit_length() - 1}",
                )
                assert any(f" {each} " in page or f" {each}," in page for each in spellings), name


def nested(depth, width=1, kind=tuple):
    value = kind()
    for _ in range(depth):
        value = kind([value] * width)
    return value


@pytest.mark.parametrize(
    ("said", "make"),
    [
        ("1,000,000 configs", lambda: tt.Space.of(itertools.repeat({"V": 1}))),
        ("10,000,000 values", lambda: tt.Space.of(itertools.repeat(dict.fromkeys(map(str, range(400)), 1)))),
        ("501 parameters", lambda: tt.Space.of([dict.fromkeys(map(str, range(501)), 1)])),
        ("takes a list of configs", lambda: tt.Space.of(3)),
        ("must be a dictionary", lambda: tt.Space.of(itertools.count())),
        ("1,000,000 values", lambda: tt.Space({"V": itertools.count()})),
        ("10,000 rules", lambda: tt.Space({"V": [1]}, where=itertools.repeat("V > 0"))),
        ("nested more than 32", lambda: tt.Space({"V": [nested(5000)]})),
        ("nested more than 32", lambda: tt.Space.of([{"V": nested(5000)}])),
        ("nested more than 32", lambda: tt.Space({"V": [1]}, default={"V": nested(5000)})),
        ("10,000 items", lambda: tt.Space({"V": [nested(20, width=10)]})),
        ("a list. Use integers", lambda: tt.Space({"V": [nested(5000, kind=list)]})),
        ("8,192 bits", lambda: tt.Space.of([{"V": 10**5000}])),
    ],
)
def test_an_absurd_space_is_refused(said, make):
    with pytest.raises(tt.InputError, match=said):
        make()


@pytest.mark.parametrize(
    ("said", "workloads"),
    [
        ("10,000 workloads", itertools.repeat({"n": 1})),
        ("10,000 combinations", {"n": itertools.count()}),
        ("nested more than 32", {"n": [nested(5000, kind=list)]}),
        ("10,000 items", [{"n": nested(20, width=10)}]),
    ],
    ids=range(4),
)
def test_absurd_workloads_are_refused(said, workloads):
    with pytest.raises(tt.InputError, match=said):
        tt.Job(tt.Command("true"), tt.Space({}), workloads=workloads)


def wide_csv(columns):
    return (",".join(map(str, range(columns))) + ",time_ms\n" + "1," * columns + "1\n").encode()


def wide_t4(parameters):
    result = {"configuration": dict.fromkeys(map(str, range(parameters)), 1), "invalidity": "compile"}
    return json.dumps({"results": [result]}).encode()


@pytest.mark.parametrize(
    ("said", "name", "make"),
    [
        (
            "200 times its size",
            "a.json.gz",
            lambda: gzip.compress(b'{"results":[') + gzip.compress(b"{}," * 2**20) * 80,
        ),
        (
            "200 times its size",
            "a.csv.gz",
            lambda: gzip.compress(b"V,time_ms\n") + gzip.compress(b"1,1\n" * 2**20) * 60,
        ),
        ("4,000,000 objects", "a.json", lambda: b'{"results":[' + b"{}," * 4_000_000),
        ("30,000,000 values", "a.json", lambda: b'{"results":[' + b"," * 30_000_001),
        ("1,000,000 rows", "a.csv", lambda: b"V,time_ms\n" + b"1,1\n" * 1_000_001),
        ("1,000 columns", "a.csv", lambda: wide_csv(20_000)),
        ("1,000 columns", "a.csv", lambda: wide_csv(60_000)),
        ("501 parameters", "a.csv", lambda: wide_csv(501)),
        ("501 parameters", "a.json", lambda: wide_t4(501)),
    ],
)
def test_an_absurd_file_is_refused_before_it_is_parsed(tmp_path, said, name, make):
    (path := tmp_path / name).write_bytes(make())

    done = run("analyze", path)

    path.unlink()
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


def test_a_file_that_is_too_large_is_refused_unread(tmp_path):
    with (path := tmp_path / "a.json").open("wb") as file:
        file.truncate(2**40)

    with pytest.raises(tt.InputError, match="512 MiB"):
        files.read_json(path)


def test_a_huge_view_or_list_is_wrong_before_it_is_copied_and_no_escape_code_is_quoted():
    def twice(x, state, V):
        huge = np.broadcast_to(x[0], (10**7, 10**7))
        if V == "loud":
            raise ValueError(f"{RED}no{CLIPBOARD}\b")
        if V == "stored":
            state["a"] = huge
        endless = [x]
        endless.append(endless)
        return {"view": huge, "beside": (2 * x, huge), "list": [0.0] * 10**5, "cycle": endless}.get(V, 2 * x)

    faults = ["view", "beside", "stored", "list", "cycle", "loud"]
    arguments = {"x": np.linspace(1, 2, 8), "state": {"a": np.ones(2)}}
    job = tt.Job(tt.Function(twice), tt.Space({"V": ["right", *faults]}, default={"V": "right"}), arguments=arguments)

    trials = {each.config["V"]: each for each in tt.tune(job).trials}

    assert [trials[each].status for each in faults] == ["wrong"] * 5 + ["launch_failed"]
    assert "it returns output with shape [10000000, 10000000]" in trials["view"].detail
    assert "more than 10,000 values" in trials["list"].detail
    assert trials["loud"].detail.startswith(r"it raised ValueError: no\x08 (")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_huge_view_is_wrong_where_no_default_says_what_to_expect(library):
    module = pytest.importorskip(library)

    def twice(x, V):
        return module.broadcast_to(x[0], (10**7, 10**7) if V else (8, 8))

    trials = tt.tune(tt.Job(tt.Function(twice), tt.Space({"V": [1, 0]}), arguments={"x": module.ones(8)})).trials

    assert {each.config["V"]: each.status for each in trials} == {0: "ok", 1: "wrong"}


def test_a_programs_last_words_and_log_hold_no_escape_code():
    said = f"1%\r2%\r{RED}error{CLIPBOARD}\x1b[0m: no\x9b\n"

    ending = run_program([sys.executable, "-S", "-c", f"import os; os.write(2, {said.encode()!r}); os._exit(3)"])

    assert ending.failure.detail == r"it ended with exit status 3, after printing: error: no\x9b."
    assert ending.build_failure().detail == r"error: no\x9b"


@pytest.mark.parametrize("flags", [[], ["-R", "nothing"]], ids=["in a table", "in an error"])
def test_a_files_escape_codes_do_not_reach_the_terminal(tmp_path, flags):
    result = {"configuration": {"V": RED}, "invalidity": "correct", "times": {"runtimes": [1]}, "job": f"k{CLIPBOARD}z"}

    done = run("analyze", written(tmp_path / "a.json", json.dumps({"results": [result]})), *flags)

    assert re.search(r"k\S*z", done.output) and "\x1b" not in done.output
