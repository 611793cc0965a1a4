"""The store's interface: finding and holding jobs, writing their results, and reading them back as records."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Self

from truetune.core.config import Config
from truetune.core.paths import checked_path
from truetune.core.record import Baseline, JobInfo, Pick, Record
from truetune.core.trial import JOULES, SECONDS, Round, Trial
from truetune.core.workload import canonical
from truetune.store import rows, workloads
from truetune.store.database import Database
from truetune.store.lock import exclusively
from truetune.store.workloads import Point, Wanted


class StoredJob:
    """One job's rows. Every write is a transaction of its own."""

    def __init__(self, database: Database, id: int, lock: int | None = None, machine: str = "") -> None:
        self._database, self.id, self._lock, self._machine = database, id, lock, machine
        self._launching: list[str] = []  # the keys of the configs that the lock file names
        self._unfinished: set[Config] = set()  # the configs that an earlier run died in

    def record(self, with_stale: bool = False) -> Record:
        """Return all that is stored. A trial is stale if the latest tuning lacked its config, or built other code."""
        with self._database.transaction(write=False) as sql, self._database.decoding():
            info_text, baseline = sql.execute("SELECT info, baseline FROM jobs WHERE id = ?", [self.id]).fetchone()
            info = rows.info_from(info_text)
            trials = sql.execute(
                f"SELECT {rows.TRIAL_COLUMNS} FROM trials WHERE job = ? AND stale <= ? ORDER BY position",
                [self.id, with_stale],
            )
            found = sql.execute(f"SELECT {rows.ROUND_COLUMNS} FROM rounds WHERE job = ? ORDER BY id", [self.id])
            rounds = [rows.round_from(row) for row in found]
            pick = sql.execute("SELECT pick FROM picks WHERE job = ?", [self.id]).fetchone()
            return Record(
                info,
                baseline and rows.baseline_from(baseline),
                list(rows.trials_from(trials, info.parameters)),
                [each for each in rounds if each.metric == SECONDS],
                pick and rows.pick_from(pick[0]),
                [each for each in rounds if each.metric == JOULES],
            )

    def info(self) -> JobInfo:
        with self._database.transaction(write=False) as sql, self._database.decoding():
            return rows.info_from(sql.execute("SELECT info FROM jobs WHERE id = ?", [self.id]).fetchone()[0])

    def baseline(self) -> Baseline | None:
        with self._database.transaction(write=False) as sql, self._database.decoding():
            (text,) = sql.execute("SELECT baseline FROM jobs WHERE id = ?", [self.id]).fetchone()
            return rows.baseline_from(text) if text else None

    def together(self) -> AbstractContextManager[object]:
        """Store all that the block writes, or none of it."""
        return self._database.transaction()

    def add_trials(self, trials: Iterable[tuple[int, Trial]]) -> None:
        """Store trials, each with its position in the order tried. A config's new trial replaces its old one."""
        with self._database.transaction() as sql:
            self._write(sql, trials)

    def _write(self, sql: Connection, trials: Iterable[tuple[int, Trial]]) -> None:
        sql.executemany(
            f"REPLACE INTO trials (job, position, {rows.TRIAL_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [(self.id, position, *rows.trial_row(trial)) for position, trial in trials],
        )

    def mark_stale(self, configs: Iterable[Config]) -> None:
        """Make these trials the stale ones. They are kept, since their configs may come back."""
        with self._database.transaction() as sql:
            sql.execute("UPDATE trials SET stale = 0 WHERE job = ? AND stale", [self.id])
            sql.executemany(
                "UPDATE trials SET stale = 1 WHERE job = ? AND config = ?", [(self.id, each.key) for each in configs]
            )

    def forget(self, configs: Iterable[Config]) -> None:
        """Remove these trials, with any record that runs died in them."""
        keys = [(self.id, each.key) for each in configs]
        with self._database.transaction() as sql:
            for table in ("trials", "starts"):
                sql.executemany(f"DELETE FROM {table} WHERE job = ? AND config = ?", keys)

    def positions(self) -> list[int]:
        """Return the position of each trial, stale ones included."""
        with self._database.transaction(write=False) as sql:
            return sorted(row[0] for row in sql.execute("SELECT position FROM trials WHERE job = ?", [self.id]))

    def add_rounds(self, rounds: Iterable[Round]) -> None:
        with self._database.transaction() as sql:
            statement = f"INSERT INTO rounds (job, {rows.ROUND_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
            sql.executemany(statement, [(self.id, *rows.round_row(round)) for round in rounds])

    def set_baseline(self, baseline: Baseline) -> None:
        with self._database.transaction() as sql:
            sql.execute("UPDATE jobs SET baseline = ? WHERE id = ?", (rows.baseline_json(baseline), self.id))

    def set_pick(self, pick: Pick) -> None:
        with self._database.transaction() as sql:
            best = None if pick.best is None else pick.best.key
            sql.execute("REPLACE INTO picks VALUES (?, ?, ?)", (self.id, rows.pick_json(pick), best))

    def clear_pick(self) -> None:
        with self._database.transaction() as sql:
            sql.execute("DELETE FROM picks WHERE job = ?", [self.id])

    def start_over(self, keep: Iterable[tuple[int, Trial]]) -> None:
        """Forget the baseline, with every sample and trial that was judged by it."""
        with self._database.transaction() as sql:
            for table in ("trials", "rounds", "picks"):
                sql.execute(f"DELETE FROM {table} WHERE job = ?", [self.id])
            sql.execute("UPDATE jobs SET baseline = NULL WHERE id = ?", [self.id])
            self._write(sql, keep)

    @contextmanager
    def launching(self, config: Config) -> Iterator[None]:
        """Name a config in the lock file while it is first launched, so that the next run knows if this one dies."""
        self._launching.append(config.key)
        self.write_lock()
        try:
            yield
        finally:
            self._launching.remove(config.key)
            self.write_lock()
            if config in self._unfinished:
                with self._database.transaction() as sql:
                    sql.execute("DELETE FROM starts WHERE job = ? AND config = ?", (self.id, config.key))

    def write_lock(self) -> None:
        """Write the machine, and then each config that is being launched, as lines of the lock file."""
        if self._lock is not None:
            text = "\n".join([self._machine, *self._launching])
            with suppress(OSError):
                os.ftruncate(self._lock, os.pwrite(self._lock, text.encode(), 0))

    def unfinished_launches(self) -> dict[Config, int]:
        """Return the configs that were being launched when a run died, with how many runs in a row did."""
        with self._database.transaction(write=False) as sql, self._database.decoding():
            found = sql.execute("SELECT config, unfinished FROM starts WHERE job = ?", [self.id])
            deaths = {Config.from_json(json.loads(config)): count for config, count in found}
        self._unfinished = set(deaths)
        return deaths


def _note_unfinished_launches(sql: Connection, job: int, lock: int, machine: str) -> None:
    """Count a death against each config that the lock file still names from an earlier run."""
    earlier_machine, *launching = os.pread(lock, 1 << 20, 0).decode("latin-1").split("\n")
    if machine and earlier_machine == machine:
        sql.execute("DELETE FROM starts WHERE job = ?", [job])
    else:
        sql.executemany(
            "INSERT INTO starts SELECT :job, :config, 1 WHERE json_valid(:config)"
            " ON CONFLICT DO UPDATE SET unfinished = unfinished + 1",
            [{"job": job, "config": config} for config in launching],
        )


class Store:
    """A store file, or one in memory if `path` is None. A `read_only` store never changes its file."""

    def __init__(self, path: str | os.PathLike[str] | None = None, read_only: bool = False) -> None:
        self._path: Path | None = None
        if path is not None and path != ":memory:":
            self._path = Path(checked_path(path, "db")).expanduser().resolve()
        self._database = Database(self._path, read_only)

    @property
    def is_file(self) -> bool:
        return self._path is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._database.close()

    @contextmanager
    def tuning(self, key: str, info: JobInfo, machine: str = "") -> Iterator[StoredJob]:
        """Create or update a job, and hold it: another tuner of the same job waits, then finds the work done.

        If a tuner dies, its lock file keeps `machine` and the configs that it was launching. Those are blamed for the
        death, unless the next tuner gives the same `machine`, which shows that the machine did not go down.
        """
        with exclusively(f"{self._path}-{key[:16]}.lock") if self._path else nullcontext() as lock:
            with self._database.transaction() as sql:
                sql.execute(
                    "INSERT INTO jobs (key, name, used, info) VALUES (:key, :name, :used, :info)"
                    " ON CONFLICT (key) DO UPDATE SET name = :name, used = :used, info = :info",
                    {"key": key, "name": info.name, "used": time.time(), "info": rows.info_json(info)},
                )
                (id,) = sql.execute("SELECT id FROM jobs WHERE key = ?", [key]).fetchone()
                workloads.index_workloads(sql, id, info.name, info.device, info.source, canonical(info.workloads))
                if lock is not None:
                    _note_unfinished_launches(sql, id, lock, machine)
            stored = StoredJob(self._database, id, lock, machine)
            stored.write_lock()
            yield stored

    def discard(self, job: StoredJob) -> None:
        with self._database.transaction() as sql:
            for table in ("trials", "rounds", "picks", "starts", "workloads"):
                sql.execute(f"DELETE FROM {table} WHERE job = ?", [job.id])
            sql.execute("DELETE FROM jobs WHERE id = ?", [job.id])

    def find(self, key: str) -> StoredJob | None:
        with self._database.transaction(write=False) as sql:
            row = sql.execute("SELECT id FROM jobs WHERE key = ?", [key]).fetchone()
        return StoredJob(self._database, row[0]) if row else None

    def jobs(self, name: str | None = None, limit: int = -1) -> list[StoredJob]:
        """Return all jobs, or those of one name, the most recently tuned first."""
        named = "" if name is None else "WHERE name = :name"
        query = f"SELECT id FROM jobs {named} ORDER BY used DESC, id DESC LIMIT :limit"
        with self._database.transaction(write=False) as sql:
            return [StoredJob(self._database, id) for (id,) in sql.execute(query, {"name": name, "limit": limit})]

    def jobs_like(self, info: JobInfo) -> list[StoredJob]:
        """Return the jobs that share a job's name, its device and some workload, the most recently tuned first."""
        with self._database.transaction(write=False) as sql:
            found = workloads.jobs_on(sql, info.name, info.device, info.workloads)
        return [StoredJob(self._database, id) for id in found]

    def nearest(self, wanted: Wanted, count: int) -> list[tuple[StoredJob, Point]]:
        """Return a kernel's workloads that have a pick, each with its job, the nearest first."""
        with self._database.transaction(write=False) as sql, self._database.decoding():
            found = workloads.nearest(sql, wanted, count)
        return [(StoredJob(self._database, id), each) for id, each in found]
