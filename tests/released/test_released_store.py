"""The stores and picks that releases wrote give what those releases gave. tests/released_jobs.py made them."""

import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import released_jobs
from released_jobs import FOLDER, FROM_PICKS, FROM_STORE, checked, launched, lines_of, run

import truetune as tt
from truetune.core.notices import Kind
from truetune.core.trial import Cause
from truetune.store import Store, database, schema

DB = Path("truetune.db")
RELEASES = sorted(path.stem.removeprefix("store-") for path in FOLDER.glob("store-*.db"))
OTHER_VERSION = "No stored trial was reused, as another version of truetune stored them."


@pytest.fixture(params=RELEASES)
def gave(request, tmp_path, monkeypatch):
    """What a release gave. Its files and its jobs are in the current folder."""
    monkeypatch.chdir(tmp_path)
    released_jobs.set_up(tmp_path, monkeypatch)
    shutil.copy(FOLDER / f"store-{request.param}.db", DB)
    shutil.copy(FOLDER / f"picks-{request.param}.json", "picks.json")
    return json.loads((FOLDER / f"gave-{request.param}.json").read_text())


@pytest.fixture
def with_triton(gave):
    pytest.importorskip("triton")
    if gave["tools"] != released_jobs.tools():
        pytest.skip("a kernel has another hash under another Python or Triton")


def holds(new, old):
    """Return whether JSON has all that older JSON had."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(name in new and holds(new[name], each) for name, each in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def figures(cells):
    return [each for each in cells if each[:1].isdigit()]


def pragma(name):
    with closing(sqlite3.connect(DB)) as sql:
        return sql.execute(f"PRAGMA {name}").fetchone()[0]


def upgrade():
    with Store(DB) as store:
        return [job.record() for job in store.jobs()]


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize("is_upgraded", [False, True], ids=["only read", "upgraded"])
def test_analyze_export_and_report_give_what_they_gave(gave, is_upgraded):
    if is_upgraded:
        upgrade()
    before = DB.read_bytes()

    assert holds(lines_of("analyze", "truetune.db"), gave["analyze"])
    exported = run("export", "truetune.db", "--format", "json").stdout
    assert holds(json.loads(exported), json.loads(Path("picks.json").read_text()))
    assert run("export", "truetune.db", "--job", "twice", "--format", "csv").stdout == gave["csv"]
    shown = iter(figures(released_jobs.report_cells()))
    assert figures(gave["report"]) and [each for each in figures(gave["report"]) if each not in shown] == []
    assert DB.read_bytes() == before and [each for each in os.listdir() if each.startswith(DB.name)] == [DB.name]


def test_check_gives_what_it_gave(gave):
    assert {job: checked(job) for job in gave["check"]} == gave["check"]


def test_check_says_what_it_can_tell_of_a_change(gave):
    edit("k.c", "2 * x[i]", "x[i] + x[i]")
    (edited,) = lines_of("check", "twice.py")
    edit("twice.py", "2048, 4096", "2048")

    assert any("not known whether the source has changed" in each for each in edited["warnings"])
    assert checked("twice")["changed"]


def test_a_rerun_starts_from_the_old_pick_and_blames_nothing_of_the_users(gave):
    for job in gave["check"]:
        (result,) = lines_of("tune", f"{job}.py", "--strategy", "exhaustive", "--budget", "2")

        assert [each["config"] for each in result["trials"]] == [{"REPEATS": 80}, {"REPEATS": 1}]
        assert [each for each in result["warnings"] if "reused" in each] == [OTHER_VERSION]
    assert len(upgrade()) == len(gave["analyze"]) + len(gave["check"])


def test_an_old_workload_is_not_exported_beside_a_newer_tuning_whose_source_may_differ(gave):
    edit("k.c", "2 * x[i]", "x[i] + x[i]")
    edit("twice.py", "2048, 4096", "2048")
    run("tune", "twice.py", "--budget", "2")

    done = run("export", "truetune.db", "--job", "twice", "--format", "json")

    assert [each["workload"]["n"] for each in json.loads(done.stdout)["jobs"][0]["picks"]] == [2048]
    assert "an older truetune tuned it" in " ".join(done.stderr.split())


def test_the_decorator_takes_old_picks_but_not_for_an_edited_kernel(gave, with_triton):
    shutil.copy("kernel.py", "edited.py")
    edit("edited.py", "x + STEP", "x + 2 * STEP")
    rerun = [1024, "kernel", {"TRUETUNE_DB": "truetune.db"}, {"budget": 1}]
    as_before = [[1024, "kernel", each, {}] for each in (FROM_STORE, FROM_PICKS)]
    run("export", "truetune.db", "-o", "new.json")  # a release's own picks do not say which source they are for
    edits = [[1024, "edited", each, {}] for each in (FROM_STORE, FROM_PICKS | {"TRUETUNE_PICKS": "new.json"})]

    *unedited, edited, exported, retuned, upgraded = launched(
        *as_before, *edits, rerun, [2048, "kernel", FROM_STORE, {}]
    )

    assert unedited == gave["decorator"][::2] == [{"block": 512, "warnings": []}] * 2
    assert edited["block"] == 16
    assert "a pick for another source or compiler, where that passes its check" in exported["warnings"][0]
    assert retuned == upgraded == {"block": 512, "warnings": []}


def test_a_kernel_for_a_gpu_has_the_hash_that_its_stored_picks_name(gave, with_triton):
    assert released_jobs.compiled_source("truetune.backends.triton.identity") == gave["compiled_source"]


def test_processes_that_upgrade_a_store_at_once_all_read_it_whole(gave):
    with Store(DB, read_only=True) as store:
        records = [job.record() for job in store.jobs()]

    assert list(ThreadPoolExecutor(6).map(lambda _: upgrade(), range(6))) == [records] * 6
    assert (pragma("user_version"), pragma("journal_mode")) == (schema.VERSION, "delete")


def test_a_reader_sees_what_an_older_release_has_written_since(gave):
    before = len(lines_of("analyze", "truetune.db"))
    with closing(sqlite3.connect(DB)) as sql, sql:
        sql.execute("DELETE FROM jobs WHERE name = 'table'")

    assert len(lines_of("analyze", "truetune.db")) == before - 1


def test_an_upgrade_that_fails_leaves_the_rows_as_they_were(gave):
    with closing(sqlite3.connect(DB)) as sql, sql:
        sql.execute("UPDATE picks SET pick = '{' WHERE job = 2")
        before = list(sql.iterdump())

    with pytest.raises(tt.InputError, match="is damaged"):
        upgrade()
    with closing(sqlite3.connect(DB)) as sql:
        assert list(sql.iterdump()) == before


@pytest.mark.parametrize("gave", ["abfbc9c"], indirect=True)
def test_a_store_with_a_write_ahead_log_is_not_upgraded_while_its_release_has_it_open(gave, monkeypatch):
    monkeypatch.setattr(database, "_SOLE_USE_S", 0)
    with closing(sqlite3.connect(DB)) as sql:
        sql.execute("SELECT * FROM jobs").fetchall()

        with pytest.raises(tt.InputError, match="another program has it open"):
            upgrade()
    assert len(upgrade()) == len(gave["analyze"])


def test_old_warnings_read_as_they_did_and_keep_their_meaning(gave):
    kinds = {
        "Another process is using the GPU, so its times are unreliable. Tune on an idle device.": Kind.SHARED,
        "The call's inputs or outputs were empty, zero or NaN, so the pick is not verified.": Kind.VOID_CALL,
        "The pick passes its checks, but it differs from the baseline on {x}.": Kind.QUOTED_CAVEAT,
        "The command never uses {N}, so it changes nothing.": Kind.QUOTED,
    }
    with closing(sqlite3.connect(DB)) as sql, sql:
        sql.execute("UPDATE picks SET pick = json_set(pick, '$.warnings', json(?))", [json.dumps(list(kinds))])

    picks = [record.pick for record in upgrade() if record.pick]

    assert picks and all({str(each): each.kind for each in pick.notices} == kinds for pick in picks)


@pytest.mark.parametrize(
    ("detail", "cause"), [("CompileTimeAssertionFailure: too small", Cause.REJECTED), ("ValueError: too small", None)]
)
def test_a_config_that_its_kernel_ruled_out_is_still_known_as_such(gave, detail, cause):
    with closing(sqlite3.connect(DB)) as sql, sql:
        sql.execute("UPDATE trials SET status = 'build_failed', detail = ?", [detail])

    assert {trial.cause for record in upgrade() for trial in record.trials} == {cause}
