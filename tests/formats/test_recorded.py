import gzip
import itertools
from random import Random

import pytest

import truetune as tt
from truetune.formats.recorded import RecordedOutcome, read_recording

CLEAN = "TILE,SCALE,MODE,FAST,time_ms,status\n8,0.5,rows,true,1.5,ok\n16,2.25,cols,false,,build_failed\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, data, name="scan-A100-SXM.csv"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_recording(folder / name)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(",", " , ").replace("\n", ",\n"),
        CLEAN.replace("1.5", '"1,5"'),
        "Measured on Monday\n" + CLEAN,
        CLEAN.replace("8,", "8.0,").replace("16,", "16.0,"),
        CLEAN.replace("status", "status,gflops").replace("ok", "ok,31").replace("failed", "failed,0"),
        CLEAN.replace("16,", "16.0,"),
        GERMAN,
        CLEAN.replace("0.5", "\uff10\uff0e\uff15"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    recording = read(tmp_path, data)

    assert (recording.kernel, recording.device) == ("scan", "A100-SXM")
    assert {config.label: outcome for config, outcome in recording.outcomes.items()} == {
        "TILE=8 SCALE=0.5 MODE=rows FAST=True": RecordedOutcome("ok", 0.0015),
        "TILE=16 SCALE=2.25 MODE=cols FAST=False": RecordedOutcome("build_failed"),
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no header with a time_ms"),
        ("A,time_ms\n", "no rows"),
        ("time_ms,status\n1,ok\n", "no parameter"),
        ("A,A,time_ms\n1,1,1\n", "two columns named A"),
        (CLEAN + "32,1", "line 4 has 2 fields"),
        (CLEAN.replace("1.5", "1,5"), "line 2 has 7 fields"),
        (CLEAN.replace("1.5", '"1,500"'), "line 2: the comma in time_ms 1,500"),
        (GERMAN.replace("2,25", "2.25"), "the comma in SCALE"),
        (GERMAN.replace("16;", "1.024;"), "line 3: the point in TILE 1.024"),
        (CLEAN.replace("0.5", "#DIV/0!"), "line 2: SCALE is #DIV/0!, a spreadsheet's error"),
        ("A,time_ms,workload,job,device\n1,1,n=1,k,D\n1,2,n=2,k,D\n", "it holds 2 workloads"),
        (CLEAN.replace("1.5", "-1"), 'line 2: time_ms is "-1"'),
        (CLEAN.replace("1.5", ""), 'line 2: time_ms is ""'),
        (CLEAN.replace("rows", ""), "line 2 has no value for MODE"),
        (CLEAN.replace("build_failed", "build_faild"), "Did you mean build_failed"),
        (CLEAN + "8,0.5,rows,true,9,ok", "line 4 gives .* a second, different outcome"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged or cut off"),
        (b"\x89PNG", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(tt.InputError, match=f"scan-A100-SXM.csv: .*{message}"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1\xa0024", 1024),
        ("1 250,75", 1250.75),
        ("\u22124", -4),
        ("'-O3", "-O3"),
        ("128 256", "128 256"),
        ("2²", "2²"),
        ("'a'", "'a'"),
    ],
)
def test_a_spreadsheets_spelling_gives_the_value_and_other_text_stays(tmp_path, cell, value):
    assert list(read(tmp_path, f"A;time_ms\n{cell};1,5\n").outcomes) == [{"A": value}]


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(tt.InputError, match="cannot be read"):
        read_recording(tmp_path / "absent.csv")


def test_a_real_recording_is_read_whole(shared):
    outcomes = read_recording(shared / "spaces/convolution-RTX_3090.csv.gz").outcomes.values()

    assert (len(outcomes), sum(outcome.status == "build_failed" for outcome in outcomes)) == (6768, 1426)
    assert min(outcome.seconds for outcome in outcomes if outcome.seconds) == pytest.approx(0.5229e-3, rel=1e-4)


def test_measurements_are_no_parameters_whatever_the_order_of_the_columns(tmp_path):
    points = enumerate(itertools.product([1, 2, 4], [16, 32, 64, 128], [0.5, 1, 1.5]))
    rows = [
        {"M": m, "TILE": tile, "SCALE": scale, "time_ms": 1 + i, "status": "ok", "build_s": i % 2, "gflops": i + 0.5}
        for i, (m, tile, scale) in points
    ]
    names, random = list(rows[0]), Random(0)

    for _ in range(40):
        random.shuffle(names)
        text = "\n".join(",".join(map(str, each)) for each in [names, *(map(row.get, names) for row in rows)])
        tables = read(tmp_path, text).by_workload(["m"])

        assert list(tables) == [{"M": 1}, {"M": 2}, {"M": 4}]
        assert {frozenset(config) for table in tables.values() for config in table} == {frozenset({"TILE", "SCALE"})}


def test_an_axis_must_be_spelt_exactly_only_where_two_columns_are_alike(tmp_path):
    recording = read(tmp_path, "bm,BM,time_ms\n1,2,3")

    assert list(recording.by_workload(["BM"])) == [{"BM": 2}]
    with pytest.raises(tt.InputError, match="could be the column bm or BM"):
        recording.by_workload(["Bm"])
