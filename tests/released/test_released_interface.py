"""All that a release offered is still offered. Each JSON file here is the output of tests/interface.py at one."""

import json
import re
from pathlib import Path

import interface
import pytest
from jobs import job_file
from stores import add_job, run

RELEASES = sorted(Path(__file__).parent.glob("interface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("part", interface.PARTS)
def test_nothing_that_was_released_is_gone(release, part):
    if part == "names":
        pytest.importorskip("torch"), pytest.importorskip("triton")
    then, now = set(json.loads(release.read_text())[part]), set(interface.PARTS[part]())

    assert then and then - now == set()
    # A new argument of an old function must be optional, or old calls would fail.
    required = [found for line in now - then if (found := re.fullmatch(r"(.*)\(.* required\)", line))]
    assert [found[0] for found in required if found[1] in then] == []


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("job = waiting_job([1])", 0),
        ("job = waiting_job([1], reference=lambda x: 3 * x)", 1),
        ("job = None", 2),
        ("raise KeyboardInterrupt", 130),
    ],
)
def test_a_tuning_keeps_its_exit_statuses(tmp_path, body, status):
    assert run("tune", job_file(tmp_path, body), "--db", tmp_path / "t.db").exit_code == status


def test_check_and_export_exit_with_1_when_they_have_no_pick_to_stand_by(tmp_path):
    db, unfinished = tmp_path / "t.db", add_job(tmp_path / "u.db", [({"P": 1}, [1.0])], finished=False)
    run("tune", job_file(tmp_path, "job = waiting_job([1])"), "--db", db)
    edited = job_file(tmp_path, "job = waiting_job([1], reference=lambda x: 3 * x)")

    assert [run("check", edited, "--db", db).exit_code, run("export", unfinished).exit_code] == [1, 1]
