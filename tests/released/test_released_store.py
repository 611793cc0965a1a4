"""Jobs are still found in a store that a release wrote, by tests/released_jobs.py."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import released_jobs
from jobs import written
from stores import run

import truetune as tt


@pytest.fixture(params=sorted(Path(__file__).parent.glob("store-*.db")), ids=lambda path: path.stem)
def db(request, tmp_path, monkeypatch):
    released_jobs.on_one_processor(monkeypatch)
    return shutil.copy(request.param, tmp_path)


def samples(db):
    with closing(sqlite3.connect(db)) as sql:
        return sql.execute("SELECT job, workload, samples FROM rounds ORDER BY id").fetchall()


@pytest.mark.parametrize(
    ("make", "best", "trials"), [(released_jobs.c_job, {"REPEATS": 1}, 3), (released_jobs.command_job, {"T": 1}, 2)]
)
def test_a_released_job_is_not_timed_again(db, tmp_path, make, best, trials):
    before = samples(db)

    result = tt.tune(make(tmp_path), db=db)

    assert (result.best, result.verdict, result.measured, result.reused) == (best, "faster", 0, trials)
    assert samples(db) == before


def test_a_released_replay_is_not_run_again(db, tmp_path):
    done = run("replay", written(tmp_path / "table-GPU.csv", released_jobs.TABLE), "--db", db, "--json")

    assert [json.loads(done.stdout)[name] for name in ("best", "measured", "reused")] == [{"P": 2}, 0, 3]


def test_a_released_store_is_analyzed_and_exported_without_being_changed(db):
    before = Path(db).read_bytes()

    analyzed = [json.loads(line) for line in run("analyze", db, "--json").stdout.splitlines()]
    exported = {each["name"]: each["picks"][0] for each in json.loads(run("export", db).stdout)["jobs"]}

    assert [len(each["trials"]) for each in analyzed] == [3, 2, 3]
    assert [exported[name]["config"] for name in ("table", "twice", "run.sh")] == [{"P": 2}, {"REPEATS": 1}, {"T": 1}]
    assert exported["twice"]["workload"] == {"n": 2048, "shape": [1, 2], "kind": "float32"}
    assert Path(db).read_bytes() == before
