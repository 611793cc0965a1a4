"""Jobs are still found in a store that a release wrote, by tests/released_jobs.py."""

import json
import shutil
from pathlib import Path

import pytest
import released_jobs
from stores import run


@pytest.fixture(params=sorted(Path(__file__).parent.glob("store-*.db")), ids=lambda path: path.stem)
def db(request, tmp_path, monkeypatch):
    released_jobs.on_one_processor(monkeypatch)
    return shutil.copy(request.param, tmp_path)


def test_a_released_store_is_analyzed_and_exported_without_being_changed(db):
    before = Path(db).read_bytes()

    analyzed = [json.loads(line) for line in run("analyze", db, "--json").stdout.splitlines()]
    exported = {each["name"]: each["picks"][0] for each in json.loads(run("export", db).stdout)["jobs"]}

    assert [len(each["trials"]) for each in analyzed] == [3, 2, 3]
    assert [exported[name]["config"] for name in ("table", "twice", "run.sh")] == [{"P": 2}, {"REPEATS": 1}, {"T": 1}]
    assert exported["twice"]["workload"] == {"n": 2048, "shape": [1, 2], "kind": "float32"}
    assert Path(db).read_bytes() == before
