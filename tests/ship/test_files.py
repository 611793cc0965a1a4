"""`export` and `report` replace only their own files, keep their mode, and lose nothing when a write fails."""

import errno
import json
import os
import stat
import subprocess

import pytest
from jobs import command, written
from stores import add_job, run

KINDS = ["header", "python", "json", "table", "csv", "t4", "report"]
OTHERS = {
    "header": '#pragma once\n// Unlike the file that says "Written by truetune export", this one is mine.\n',
    "python": '"""Mine."""\nMARK = "Written by truetune export. Export again rather than edit."\n',
    "json": '{"about": {"format": "truetune-picks"}}',
    "table": json.dumps({"8": {"T": 5}}, indent=4) + "\n",  # as vLLM's own script writes one
    "csv": "T,time_ms,status\n1,2.0,ok\n",
    "t4": '{"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}, "results": [\n{"configuration": {}}]}',
    "report": '<!doctype html>\n<html lang="en"><head><title>Tests of truetune: 3 failed</title></head></html>',
}


def store(path, winner):
    return add_job(path, [({"T": 1}, [2.0]), ({"T": winner}, [1.0])], [{"n": 8}])


@pytest.fixture
def db(tmp_path):
    return store(tmp_path / "t.db", 2)


def write(kind, db, path, *flags):
    if kind == "report":
        pytest.importorskip("matplotlib")
    return run(*(["report"] if kind == "report" else ["export", "--format", kind]), db, "-o", path, *flags)


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_file_is_replaced_only_by_force(db, tmp_path, kind):
    mine = written(tmp_path / "mine", OTHERS[kind])

    done = write(kind, db, mine)

    assert (done.exit_code, mine.read_text(), done.stderr.count("\n")) == (2, OTHERS[kind], 1)
    assert str(mine) in done.stderr and "--force" in done.stderr
    assert write(kind, db, mine, "--force").exit_code == 0
    assert mine.read_text() != OTHERS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_is_replaced_by_its_own_kind_alone_and_keeps_its_mode(db, tmp_path, kind):
    path, later = tmp_path / "out", store(tmp_path / "later.db", 3)
    write(kind, db, path)
    path.chmod(0o640)
    before = path.read_bytes()

    others = [write(other, later, path).exit_code for other in KINDS if other not in (kind, "report")]

    assert (set(others), path.read_bytes()) == ({2}, before)
    assert write(kind, later, path).exit_code == 0
    assert path.read_bytes() != before
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("kind", ["json", "report"])
def test_another_store_is_kept_and_the_one_being_read_even_by_force(db, tmp_path, kind):
    other = store(tmp_path / "other.db", 3)
    before = db.read_bytes(), other.read_bytes()

    assert [write(kind, db, other).exit_code, write(kind, db, db, "--force").exit_code] == [2, 2]
    assert (db.read_bytes(), other.read_bytes()) == before


def test_a_link_stays_a_link_and_its_target_is_judged(db, tmp_path):
    link, target = tmp_path / "link", written(tmp_path / "elsewhere/target", "mine")
    link.symlink_to(target)
    target.chmod(0o600)

    assert (write("json", db, link).exit_code, target.read_text()) == (2, "mine")
    assert write("json", db, link, "--force").exit_code == 0
    assert link.is_symlink() and json.loads(target.read_text())["jobs"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_link_to_itself_is_refused(db, tmp_path):
    (tmp_path / "loop").symlink_to("loop")

    assert "cannot be written" in write("json", db, tmp_path / "loop").stderr
    assert (tmp_path / "loop").is_symlink()


def test_a_full_disk_leaves_the_earlier_export_and_no_draft(db, tmp_path, monkeypatch):
    path, later = tmp_path / "out/picks.json", store(tmp_path / "later.db", 3)
    write("json", db, path)
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    done = write("json", later, path)

    assert (done.exit_code, path.read_bytes(), list(path.parent.iterdir())) == (2, before, [path])
    assert "No space left" in done.stderr


def test_a_new_export_is_newer_than_the_one_it_replaces(db, tmp_path):
    write("header", db, path := tmp_path / "picks.h")
    os.utime(path, (0, 0))

    write("header", db, path)

    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("text", ["", json.dumps({"8": {"T": 2}}, indent=4) + "\n"], ids=["empty", "the_same_table"])
def test_a_file_that_has_nothing_to_lose_needs_no_force(db, tmp_path, text):
    path = written(tmp_path / "table.json", text)

    assert write("table", db, path).exit_code == 0
    assert json.loads(path.read_text()) == {"8": {"T": 2}}


def test_standard_output_by_its_name_is_added_to(db, tmp_path):
    with written(tmp_path / "log", "earlier\n").open("a") as log:
        subprocess.run(command("export", db, "--format", "csv", "-o", "/dev/stdout"), stdout=log, check=True)

    assert (tmp_path / "log").read_text().startswith("earlier\nT,time_ms")
