"""A store needs only what a network file system offers, and is shared safely."""

import errno
import fcntl
import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
from stores import add_job, run

import truetune as tt
from truetune.store import Store, mounts
from truetune.store.database import Database
from truetune.store.lock import exclusively

ROWS = [({"T": 1}, [2.0]), ({"T": 2}, [1.0])]
COUNT = """
import pathlib, sys
from concurrent.futures import ThreadPoolExecutor
from truetune.store.lock import exclusively

def count(_):
    with exclusively(sys.argv[1] + ".lock"):
        file = pathlib.Path(sys.argv[1])
        file.write_text(str(int(file.read_text()) + 1))

list(ThreadPoolExecutor(3).map(count, range(200)))
"""
HALF_WRITE = """
import os, sqlite3, sys
sql = sqlite3.connect(sys.argv[1])
sql.execute("PRAGMA cache_size = 1")
sql.execute("UPDATE jobs SET info = zeroblob(1000000)")
os._exit(0)
"""


@pytest.fixture
def db(tmp_path):
    return add_job(tmp_path / "t.db", ROWS)


def journal(db, change=""):
    with closing(sqlite3.connect(db)) as sql:
        return sql.execute(f"PRAGMA journal_mode {change}").fetchone()[0]


def picks(db):
    with Store(db, read_only=True) as store:
        return [job.record().pick.best["T"] for job in store.jobs()]


def failing(number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_store_uses_no_shared_memory_and_leaves_no_other_file(db):
    assert (journal(db), picks(db), os.listdir(db.parent)) == ("delete", [2], ["t.db"])


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_store_in_a_folder_that_cannot_be_written_is_read(db, monkeypatch, mode):
    journal(db, f"= {mode}")
    monkeypatch.setattr(tempfile, "TemporaryFile", failing(errno.EROFS))

    assert (picks(db), os.listdir(db.parent)) == ([2], ["t.db"])


def test_a_store_whose_writer_was_killed_reads_as_at_its_last_commit(db):
    subprocess.run([sys.executable, "-c", HALF_WRITE, db], check=True)

    assert db.with_name("t.db-journal").exists()
    assert picks(db) == [2]


def test_a_file_system_without_flock_holds_a_store(db, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))

    assert picks(add_job(db, ROWS)) == [2, 2]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_refused_for_tuning_but_can_be_read(db, monkeypatch, number):
    monkeypatch.setattr(fcntl, "lockf", failing(number))

    with pytest.raises(tt.InputError, match=r"cannot lock files.*local disk"):
        add_job(db, ROWS)
    assert run("export", db).exit_code == 0


@pytest.mark.parametrize(
    ("mounted", "said"),
    [
        (["{here} nfs rw,vers=3,nolock,local_lock=all"], "nfs, mounted with nolock"),
        (["{above} nfs4 rw,local_lock=posix"], "local_lock=posix"),
        (["{here} ext4 rw", "{above} lustre rw,localflock"], "localflock"),
        (["{here} cifs rw,nobrl"], "nobrl"),
        (["{here} fuse.sshfs rw"], "fuse.sshfs"),
        (["{here} beegfs rw,cfgFile={above}/false.conf"], "tuneUseGlobalFileLocks"),
        (["{here} beegfs rw,cfgFile={above}/true.conf"], None),
        (["{here} nfs4 rw,local_lock=none"], None),
        (["{here} nfs rw,local_lock=flock"], None),
        (["{here} lustre rw,flock"], None),
        (["{above} nfs rw,nolock", "{here} ext4 rw"], None),
        (["{above}/my nfs rw,nolock"], None),
    ],
)
def test_a_network_disk_whose_locks_are_local_is_refused_for_tuning_but_can_be_read(
    tmp_path, monkeypatch, mounted, said
):
    db = add_job(tmp_path / "my disk" / "t.db", ROWS)
    for word in "true", "false":
        (tmp_path / f"{word}.conf").write_text(f"# tuneUseGlobalFileLocks = true\ntuneUseGlobalFileLocks = {word}")
    lines = "".join(f"host:/x {each} 0 0\n" for each in [*mounted, "/ ext4 rw"])
    (tmp_path / "mounts").write_text(lines.format(above=tmp_path, here=rf"{tmp_path}/my\040disk"))
    monkeypatch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")

    with pytest.raises(tt.InputError, match=f"would not see its locks.*{said}") if said else nullcontext():
        add_job(db, ROWS)
    assert picks(db) == ([2] if said else [2, 2])


def test_a_commit_is_made_safe_from_a_power_cut(db):
    with closing(Database(db, read_only=False)) as database, database.transaction() as sql:
        assert sql.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


@pytest.mark.parametrize("place", [b"TABLE picks", b"baseline TEXT", b'"parameters"', b'"verdict"', b"[2.0"])
@pytest.mark.parametrize("byte", [b"\xff", b"x"])
def test_a_bad_byte_in_the_schema_or_a_row_is_called_damage(db, place, byte):
    db.write_bytes(db.read_bytes().replace(place, place[:1] + byte + place[2:]))

    done = run("analyze", db)

    assert (done.exit_code, "is damaged" in done.stderr, done.stderr.count("\n")) == (2, True, 1)


def test_the_lock_admits_one_thread_of_one_process_at_a_time(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    processes = [subprocess.Popen([sys.executable, "-c", COUNT, counter]) for _ in range(3)]

    assert [each.wait() for each in processes] == [0, 0, 0]
    assert (counter.read_text(), os.listdir(tmp_path)) == ("600", ["counter"])


def test_a_lock_file_that_another_machine_removed_is_opened_again(tmp_path, monkeypatch):
    answers = iter([failing(errno.ESTALE), fcntl.lockf])
    monkeypatch.setattr(fcntl, "lockf", lambda *arguments: next(answers)(*arguments))

    with exclusively(str(tmp_path / "lock")) as descriptor:
        assert os.path.samestat(os.fstat(descriptor), os.stat(tmp_path / "lock"))


def test_a_lock_file_that_a_power_cut_left_full_of_zeros_is_taken(tmp_path, monkeypatch):
    (tmp_path / "lock").write_bytes(bytes(40))
    monkeypatch.setattr("truetune.store.lock.time", SimpleNamespace(sleep=lambda _: pytest.fail("it waits")))

    with exclusively(str(tmp_path / "lock")):
        pass

    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("job", [{"name": "caf\udce9"}, {"workloads": [{"file": "caf\udce9"}]}])
def test_a_name_that_is_not_unicode_is_refused_as_bad_input(tmp_path, job):
    with pytest.raises(tt.InputError, match="not valid Unicode"):
        add_job(tmp_path / "t.db", ROWS, **job)


def test_a_disk_that_fills_while_a_store_is_made_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr("truetune.store.schema.upgrade", failing(errno.ENOSPC))

    with pytest.raises(tt.InputError, match="No space left") as raised:
        Store(tmp_path / "t.db")

    assert "damaged" not in str(raised.value)


def test_writers_that_create_one_store_at_once_all_keep_their_jobs(tmp_path):
    with Store(add_job(tmp_path / "model.db", ROWS)) as model:
        info = model.jobs()[0].record().info

    def write(key):
        with Store(tmp_path / "t.db") as store, store.tuning(key, info):
            pass

    list(ThreadPoolExecutor(8).map(write, "abcdefgh"))

    with Store(tmp_path / "t.db") as store:
        assert len(store.jobs()) == 8
