"""Data files and expressions give back what was written, and anything else is read or refused, never a crash."""

import copy
import gzip
import json
import sqlite3
from contextlib import closing, suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jobs import KERNELS

from truetune.cli.t1job import job_from
from truetune.core.errors import InputError
from truetune.formats.files import read_json
from truetune.formats.recorded import read_recording
from truetune.formats.records import read_records
from truetune.formats.t1 import budget_of
from truetune.ship.picks import read_picks
from truetune.space.expression import Expression
from truetune.space.ranges import parse_ranges, parse_registry


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def soup(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=20).map("".join)


def compound(parts):
    signs = st.sampled_from(["+", "-", "*", "//", "%", "&", "|", "^", "<", "<=", "==", "!=", "and", "or"])
    forms = st.sampled_from(["{0} {3} {1}", "({0}) {3} {1}", "-{0}", "(not {0})", "min({0}, {1})", "{0} < {1} <= {2}"])
    forms |= st.sampled_from(["({0} if {1} else {2})", "({0} in [{1}, {2}])", "sum([A * {0} for A in range(3)])"])
    return st.builds(str.format, forms, parts, parts, parts, signs)


@given(st.recursive(st.sampled_from(["A", "B", "0", "1", "7"]), compound), st.integers(-9, 9), st.integers(-9, 9))
@example("(A % 7 or B) + (A and B)", 7, 5)
def test_an_expression_means_what_it_does_in_python(text, a, b):
    def outcome(function):
        with suppress(ZeroDivisionError):
            return function({"A": a, "B": b})

    assert outcome(Expression(text)) == outcome(lambda scope: eval(text, scope))


@given(soup("A", "1", "'x'", "(", ")", "[", "]", ".", ",", "**", "<<", " for A in ", " if ", "range", "lambda:", "\0"))
def test_any_text_is_an_expression_or_refused(text):
    with suppress(InputError):
        assert all(name in text for name in Expression(text).names)


bounds = st.tuples(st.integers(-99, 99), st.integers(0, 99), st.integers(1, 9))


@given(st.lists(bounds, max_size=3), st.sampled_from([" ", "\t", "  "]), st.sampled_from(["\n", "\r\n", " \n"]))
def test_ranges_are_read_alike_from_a_source_and_from_a_registry(listed, gap, end):
    spans = [f"{low}:{low + length}:{step}" for low, length, step in listed]
    source = "".join(f"// %RANGE% M{i} s{i} {span}{end}int x;{end}".replace(" ", gap) for i, span in enumerate(spans))
    registry = ",".join(["sum", *(f"M{i}|s{i}={span}" for i, span in enumerate(spans))]) + end

    found = parse_ranges(source, "k.cu")

    assert [each.values for each in found] == [range(low, low + length + 1, step) for low, length, step in listed]
    assert parse_registry(registry, "r.csv") == {"sum": found}


@given(soup(" A", " a", " 1", ":", "0", "-1", "9" * 30, "|", "=", ",", "\n", "// %RANGE%", "²"))
def test_any_range_is_read_or_refused_with_its_place(text):
    for parse in (parse_ranges, parse_registry):
        try:
            parse(f"// %RANGE%{text}", "k.cu")
        except InputError as error:
            assert str(error).startswith("k.cu")


@given(
    st.dictionaries(st.tuples(st.integers(-99, 99), st.sampled_from(["a b", "é", "x,y;"])), st.integers(1, 9999)),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_a_recorded_space_reads_alike_in_every_dialect(folder, times, delimiter, end, encoding, pack):
    times = {(100, "z"): 1} | times
    rows = [("N", "S", "time_ms"), *((str(n), f'"{s}"', f"{time / 100}") for (n, s), time in times.items())]
    text = end.join(map(delimiter.join, rows))
    (path := folder / "k-d.csv").write_bytes(pack(text.replace(".", ".,"[delimiter == ";"]).encode(encoding)))

    found = read_recording(path).outcomes

    assert {(each["N"], each["S"]): round(outcome.seconds * 1e5) for each, outcome in found.items()} == times


@given(soup("1", ",", ",", "\n", ";", '"', ".", "e999", "ok", "nan", "-", "status", "time_ms", "\0", "\r"))
def test_any_recorded_space_is_read_or_refused_with_its_place(folder, text):
    (path := folder / "k-d.csv").write_text(f"A,time_ms\n{text}")

    try:
        assert read_recording(path).outcomes
    except InputError as error:
        assert str(error).startswith(f"{path}: ")


plain = st.sampled_from([None, True, -1.5e-7, 12, "", 'a"]},\\', "é"])
entries = st.lists(st.dictionaries(st.sampled_from("abc"), plain | st.lists(plain, max_size=2)), max_size=4)


@given(entries, st.sampled_from([None, 1]), st.data())
def test_json_that_is_cut_anywhere_gives_just_the_entries_that_are_whole(folder, listed, indent, data):
    text, ends = '{"name": "k", "results": [', []
    cut_from = len(text)
    for entry in listed:
        text += ", " * bool(ends) + json.dumps(entry, indent=indent)
        ends.append(len(text))
    cut = data.draw(st.integers(cut_from, len(text)))
    (path := folder / "cut.json").write_text(text[:cut])

    assert read_json(path, ("results",)) == ({"name": "k", "results": listed[: sum(end <= cut for end in ends)]}, True)


def places(node, path=()):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*path, key)
        yield from places(node[key], (*path, key))


def changed(document, place, value):
    parent = document = copy.deepcopy(document)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    return document


ODD = [None, True, "", "A", "[[]]", "\0", [], [[]], [None], {}, -1, 0.5, 10**400, 1e999]
PICK = {"workload": {"n": 1}, "config": {"A": 2}}
PICKS = {"format": "truetune-picks", "version": 1, "jobs": [{"name": "k", "device": "d", "arch": "", "picks": [PICK]}]}
VECTOR = {"Name": "y", "Type": "float", "MemoryType": "Vector", "Size": "ProblemSize[0]", "AccessType": "WriteOnly"}
T1 = {
    "ConfigurationSpace": {
        "TuningParameters": [{"Name": "A", "Values": "[1, 2]", "Default": 1}],
        "Conditions": [{"Expression": "A > 0"}],
    },
    "Budget": [{"Type": "ConfigurationFraction", "BudgetValue": 0.5}],
    "KernelSpecification": {
        "Language": "CUDA",
        "KernelName": "twice",
        "KernelFile": str(KERNELS / "wait.c"),
        "CompilerOptions": ["-O2"],
        "ProblemSize": [8],
        "LocalSize": {"X": "A"},
        "GridDivX": ["A"],
        "SharedMemory": 0,
        "Arguments": [VECTOR | {"FillType": "Generator", "DataSource": "i"}, VECTOR | {"Name": "x", "FillValue": 1}],
        "ReferenceArguments": [{"TargetName": "y", "FillType": "Random", "RandomSeed": 1, "ValidationThreshold": 0.1}],
    },
}


def read_t1_job(path):
    job = job_from(path)
    return job, budget_of(json.loads(path.read_text()), job.space)


@pytest.mark.parametrize(("document", "read"), [(PICKS, read_picks), (T1, read_t1_job)], ids=["picks", "t1"])
def test_a_member_of_any_kind_in_any_place_is_read_or_refused(folder, document, read):
    (path := folder / "any.json").write_text(json.dumps(document))
    assert read(path)

    for place in places(document):
        for value in ODD:
            path.write_text(json.dumps(changed(document, place, value)))
            with suppress(InputError):
                assert read(path) is not None


cells = st.sampled_from([None, "", "base", "ipt_1", "ipt_x.", b"\xff", 1, -1.0, 1e-3, 1e999])


@given(st.lists(st.tuples(cells, cells, cells), max_size=6), st.lists(st.tuples(cells, cells), max_size=2))
def test_cccls_results_are_read_whatever_their_cells_hold(folder, rows, builds):
    (path := folder / "cccl.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript("""
            PRAGMA synchronous = OFF;
            CREATE TABLE subbenches (algorithm, bench); INSERT INTO subbenches VALUES ('sum', 'all');
            CREATE TABLE builds (ctk, cccl, bench, code);
            CREATE TABLE "sum.all" (ctk, cccl, gpu, variant, center, "N{io}");
        """)
        sql.executemany("""INSERT INTO "sum.all" VALUES ('13', 'r', 'g', ?, ?, ?)""", [("base", 1e-3, 8), *rows])
        sql.executemany("INSERT INTO builds VALUES ('13', 'r', 'sum.' || hex(?), ?)", builds)
        sql.commit()

    (record,) = read_records(path)

    assert len(record.trials) == len({"base", *(str(row[0]) for row in rows)})
