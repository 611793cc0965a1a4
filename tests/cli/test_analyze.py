"""`truetune analyze`, on our stores and on CCCL's."""

import json
import math
import os
import sqlite3
from contextlib import closing

import pytest
from jobs import cli
from stores import add_job
from tables import Tabled
from typer.testing import CliRunner

import truetune as tt
from truetune.cli import app

SUM = "cub.bench.sum"
AXES = ("T{ct}", "Elements{io}[pow2]")


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def jobs_in(*arguments):
    done = analyze(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def rows_of(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def write_cccl(path, subbenches, axes=AXES, benchmark=SUM, failures=(), version="v3"):
    """`subbenches` maps each name to rows of a variant, its center and its axes' values."""
    with closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("CREATE TABLE IF NOT EXISTS subbenches (algorithm TEXT, bench TEXT, UNIQUE(algorithm, bench))")
        for table in ("builds", "runs"):
            sql.execute(
                f"CREATE TABLE IF NOT EXISTS {table} (ctk TEXT, cccl TEXT, bench TEXT, code TEXT, elapsed REAL)"
            )
        for table, variant, code in failures:
            sql.execute(f"INSERT INTO {table} VALUES ('13.0', ?, ?, ?, 1)", (version, f"{benchmark}.{variant}", code))
        for name, rows in subbenches.items():
            table, columns = f"{benchmark}.{name}".replace('"', '""'), ", ".join(f'"{axis}" TEXT' for axis in axes)
            fixed = "ctk TEXT, cccl TEXT, gpu TEXT, variant TEXT, elapsed REAL, center REAL, bw REAL, samples BLOB"
            sql.execute("INSERT OR IGNORE INTO subbenches VALUES (?, ?)", (benchmark, name))
            sql.execute(f'CREATE TABLE IF NOT EXISTS "{table}" ({fixed}, {columns})')
            values = f"'13.0', '{version}', 'H100 (5120, 132, eccon)', ?, 1, ?, NULL, x'00'{', ?' * len(axes)}"
            sql.executemany(f'INSERT INTO "{table}" VALUES ({values})', rows)
    return path


def states(variant, speedups, kind="I8"):
    return [(variant, each and 1e-5 / each, kind, str(16 + 4 * index)) for index, each in enumerate(speedups)]


@pytest.fixture
def cccl(tmp_path):
    rows = [
        *states("base", [1] * 4),
        *states("ipt_7.bif_-12", [0.9, 1.0, 1.1, 1.2]),
        *states("ipt_8.bif_0", [5, 5, 5]),
        *states("ipt_9.bif_0", [5, 5, 5, None]),
        *states("ipt_10.bif_0", [5, 5, 5]),
        ("ipt_10.bif_0", math.inf, "I8", "28"),
        *states("base", [2] * 4, "I32"),
        *states("ipt_7.bif_-12", [1] * 4, "I32"),
    ]
    failures = [("builds", "ipt_1.bif_0", 1), ("builds", "ipt_7.bif_-12", 0), ("runs", "ipt_2.bif_0", 42)]
    return write_cccl(tmp_path / "cccl_meta_bench.db", {"base": rows}, failures=failures)


def test_the_table_has_the_best_the_base_row_the_interval_the_ties_and_the_coverage(tmp_path):
    seconds = [[1.0, 1.0], [0.5, 0.25], [0.5, 0.25], [0.8, 0.8], [None, 1.0], [1.0, 1.0]]
    tt.tune(Tabled(seconds).job(weights=[1, 3]), db=tmp_path / "db", budget=5, strategy="exhaustive")

    assert rows_of(analyze(tmp_path / "db", "--top", 2)) == [
        "tabled:",
        "variant score mins means maxs",
        "V=1 3.500000 2.000000 3.000000 4.000000 pick",
        "V=2 3.500000 2.000000 3.000000 4.000000 tie",
        "V=0 1.000000 1.000000 1.000000 1.000000 base",
        "device table",
        "verdict faster: 3.500x the default (interval 3.500 to 3.500)",
        "ties V=2",
        "verified none",
        "coverage 5 of 6 (83.3%), 1 crashed",
    ]


def test_json_has_the_results_fields_with_trials_best_first(tmp_path):
    result = tt.tune(Tabled([[1.0], [None], [0.5]]).job(), db=tmp_path / "db").to_dict()

    (job,) = jobs_in(tmp_path / "db")

    assert job.keys() >= result.keys()
    assert all(job[name] == result[name] for name in ("best", "verdict", "speedup", "interval", "ties", "times"))
    assert [trial["config"]["V"] for trial in job["trials"]] == [2, 0, 1]
    assert len(jobs_in(tmp_path / "db", "--top", 1)[0]["trials"]) == 1


def test_json_of_many_trials_is_one_line_with_each_once(tmp_path):
    rows = [("base", 1, "1"), *((f"x_{x}.y_-1", 1 / x, "1") for x in range(2, 601)), ("x_1.odd", 2, "1")]

    (job,) = jobs_in(write_cccl(tmp_path / "db", {"base": rows}, axes=["N"]))

    expected = [*({"x": x, "y": -1} for x in range(600, 1, -1)), {}, {"variant": "x_1.odd"}]
    assert [trial["config"] for trial in job["trials"]] == expected


def test_an_interrupted_job_shows_its_best_so_far_as_unconfirmed(tmp_path):
    class Interrupted(Tabled):
        def run(self, variant, column):
            if variant.config["V"] == 5:
                raise KeyboardInterrupt
            return super().run(variant, column)

    with pytest.raises(KeyboardInterrupt):
        tt.tune(Interrupted([[1.0], [0.5], [2.0], [2.0], [2.0], [0.1]]).job(), db=tmp_path / "db")

    (job,) = jobs_in(tmp_path / "db")
    assert (job["verdict"], job["best"], job["speedup"], job["interval"]) == ("unconfirmed", {"V": 1}, 2.0, None)


def test_tables_of_one_name_say_which_workload_each_is_for_and_which_is_superseded(tmp_path):
    for n in (1, 2, 1):
        db = add_job(tmp_path / "db", [({"T": 1}, [1.0])], [{"n": n}])

    notes = [row for row in rows_of(analyze(db)) if row.startswith(("workload", "superseded"))]

    assert notes == ["workload n=1", "workload n=2", "workload n=1", "superseded by a later tuning, shown above"]
    assert [job["superseded"] for job in jobs_in(db, db)] == [False, False, True] * 2


def test_a_job_in_which_nothing_passed_has_no_best(tmp_path):
    tt.tune(Tabled([[None], [None]]).job(), db=tmp_path / "db")

    assert {"V=0 - - - - base, crashed", "verdict none: no config passed"} <= set(rows_of(analyze(tmp_path / "db")))


def test_cccls_database_gives_cccls_scores_and_is_not_changed(cccl):
    before = cccl.read_bytes()

    rows = rows_of(analyze(cccl, "--top", 2))

    assert rows[:4] == [
        "cub.bench.sum[T{ct}=I8]:",
        "variant score mins means maxs",
        "ipt_7.bif_-12 1.068015 0.900000 1.050000 1.200000",
        "base 1.000000 1.000000 1.000000 1.000000",
    ]
    assert "ipt_7.bif_-12 0.500000 0.500000 0.500000 0.500000" in rows[rows.index("cub.bench.sum[T{ct}=I32]:") :]
    assert (cccl.read_bytes(), list(cccl.parent.iterdir())) == (before, [cccl])


def test_cccls_failed_and_incomplete_variants_rank_last_and_its_registry_gives_the_coverage(cccl):
    cccl.with_name("cccl_meta_bench.csv").write_text(f"{SUM},TUNE_ITEMS|ipt=1:10:1,TUNE_BIAS|bif=-12:0:12\n")

    (job,) = jobs_in(cccl, "-R", ".*I8")

    assert [(trial["variant"], trial["status"]) for trial in job["trials"][2:]] == [
        *((f"ipt_{items}.bif_0", "launch_failed") for items in (8, 9, 10)),
        ("ipt_1.bif_0", "build_failed"),
        ("ipt_2.bif_0", "timeout"),
    ]
    assert (job["best"], job["coverage"]) == ({"ipt": 7, "bif": -12}, {"tried": 6, "size": 20})


def test_subbenches_share_one_score_and_versions_do_not(tmp_path):
    def rows(*speedups):
        return [("base", 1, "1"), ("base", 1, "2"), ("x_1", 1 / speedups[0], "1"), ("x_1", 1 / speedups[1], "2")]

    odd = {"axes": ["N{io}"], "benchmark": 'a"; DROP TABLE [b]runs'}
    write_cccl(tmp_path / "db", {"one": rows(1.0, 1.2), "two": rows(1.1, 1.3)}, **odd)
    write_cccl(tmp_path / "db", {"one": rows(3, 3)}, version="v4", **odd)

    old, new = jobs_in(tmp_path / "db")

    assert (round(old["speedup"], 6), new["speedup"]) == (1.174051, pytest.approx(3))
    assert new["device"].endswith("CUDA 13.0, CCCL v4")
    assert rows_of(analyze(tmp_path / "db"))[0] == odd["benchmark"] + ":"


def test_a_terminal_that_lacks_a_letter_still_gets_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    add_job(tmp_path / "truetune.db", [({"MODE": "groß"}, [1.0])])

    done = cli("analyze", cwd=tmp_path)

    assert (done.returncode, "MODE=gro\\xdf" in done.stdout) == (0, True), done.stderr


def test_cccls_database_is_found_without_being_named(cccl, monkeypatch):
    monkeypatch.chdir(cccl.parent)

    assert jobs_in() == jobs_in(cccl)


@pytest.mark.parametrize(("budget", "warns"), [(2, True), (5, False)])
def test_a_default_that_is_kept_after_few_trials_is_warned_of(budget, warns):
    result = tt.tune(Tabled([[1.0 + each] for each in range(20)]).job(), budget=budget)

    assert result.verdict == "keep_default"
    assert any("rests on only 2 measured configs, and most" in each for each in result.warnings) == warns


def test_bad_input_is_refused(cccl, tmp_path):
    (tmp_path / "text").write_text("not a database, though long enough to be taken for one")
    with closing(sqlite3.connect(cccl)) as sql:
        sql.execute(f'ALTER TABLE "{SUM}.base" DROP COLUMN center')
    empty = write_cccl(tmp_path / "empty", {})
    os.mkfifo(tmp_path / "fifo")

    for arguments, message in [
        ([tmp_path / "missing"], "missing"),
        ([tmp_path / "text"], "text"),
        ([tmp_path / "fifo"], "is a pipe"),
        ([cccl], "cannot be read as CCCL's results"),
        ([empty], "there are no results"),
        ([empty, "--top", 0], "--top must be at least 1"),
    ]:
        done = analyze(*arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
