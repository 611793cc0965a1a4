"""The command line: its output, its exit status, and bad input."""

import json
import os
import pty
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import numpy as np
import pytest
from jobs import KERNELS, cli, command, job_file, waiting_job, written
from scripted import ScriptedKernel
from typer.testing import CliRunner

import truetune as tt
from truetune.cli import app

FAULTY = "tt.CKernel(KERNELS / 'faults.c', 'twice')"
PYTHONS_HINT = "Did you mean 'workloads'?"


def test_the_demo_finds_a_faster_config_and_its_planted_bug(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("truetune.demo.CKernel", ScriptedKernel)

    result = json.loads(CliRunner().invoke(app, ["demo", "--json"]).stdout)

    assert (result["verdict"], result["verified"]) == ("faster", "reference")
    assert "unwritten" in {trial["status"] for trial in result["trials"]}
    assert not any(tmp_path.iterdir())


def test_json_is_one_line_for_each_job_whatever_the_job_and_its_kernel_print(tmp_path):
    body = f"""
        import os
        print("chatter"), os.system("echo chatter")
        talking = lambda: print("chatter") or doubling()
        jobs = [doubling_job({FAULTY}, {{"MODE": [15, 0]}}, arguments=talking), waiting_job([1])]
    """

    done = cli("tune", job_file(tmp_path, body), "--json", cwd=tmp_path)

    first, second = map(json.loads, done.stdout.splitlines())
    assert first.keys() >= {"best", "verdict", "speedup", "interval", "ties", "verified", "measured", "reused", "times"}
    assert second["trials"][0].items() >= {"config": {"MICROS": 1}, "status": "ok", "score": 1.0, "detail": ""}.items()


def test_the_summary_counts_failures_by_cause_and_no_pick_is_status_1(tmp_path):
    job = job_file(tmp_path, f"job = doubling_job({FAULTY}, {{'MODE': [9, 10, 8]}}, name='[bold]x')")

    done = cli("tune", job, cwd=tmp_path)

    assert done.returncode == 1
    assert done.stdout.startswith("[bold]x on ")
    assert "2 out_of_bounds  MODE=9: it wrote past the end" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_a_terminal_gets_a_live_bar_and_paths_start_from_the_job_file(tmp_path):
    written(tmp_path / "sub" / "k.c", "void twice(float *y, float *x, int n) { while (n--) y[n] = K * x[n]; }")
    job_file(tmp_path / "sub", "open('k.c'); job = doubling_job(tt.CKernel('k.c', 'twice'), {'K': [2, 3]})")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "CI": ""}
    run = subprocess.Popen(
        command("tune", "sub/job.py"), cwd=tmp_path, stdout=terminal, stderr=terminal, env=environment
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)

    assert run.wait() == 0
    assert "━" in shown.decode() and "0/2" in shown.decode() and "1 wrong" in shown.decode()
    assert (tmp_path / "truetune.db").exists()


def arguments_with(change):
    return f"job = waiting_job([1], arguments=lambda: doubling() | {change})"


def kernel_of(source, name="k.c"):
    return f"job = doubling_job(tt.CKernel(written(Path({name!r}), {source!r}), 'twice'), {{'A': [1]}})"


BAD_JOBS = [
    ("tt.Space({'UNROLL': [1]}, where=['UNROL > 0'])", "Did you mean UNROLL?"),
    ("tt.Space({'A': [1]}, where=['A > 1'])", "empty"),
    ("tt.Space({'A': [1]}, default={'A': 2})", "default"),
    ("tt.CKernel('absent.c', 'f')", "absent.c cannot be read"),
    ("tt.Job(tt.CKernel(KERNELS / 'wait.c', 'twice'))", "no %RANGE% lines"),
    ("job = doubling_job(tt.CKernel(KERNELS / 'wait.c', 'twise'), {'MICROS': [1]})", "Did you mean twice?"),
    ("job = doubling_job(tt.CKernel(KERNELS / 'wait.c', 'twice', compiler='nocc'), {'A': [1]})", "nocc was not found"),
    (arguments_with("{'more': 1}"), "takes 3 arguments (float *y, const float *x, int n), but the job gives 4"),
    (arguments_with("{'x': np.ones(1024)}"), "x is an array of type float64"),
    (arguments_with("{'x': np.float32(1)}").replace("[1],", "[1], reference=None,"), "x is a scalar"),
    (arguments_with("{'n': 1.5}"), "n is a scalar of type float"),
    (arguments_with("{'n': 2**40}"), "does not fit"),
    (arguments_with("{'n': 'many'}"), "n is a str"),
    (arguments_with("{'x': np.ones(2048, 'f')[::2]}"), "strided view"),
    ("job = waiting_job([1], arguments=lambda: dict(reversed(doubling().items())))", "Use the kernel's order"),
    ("job = waiting_job([1], arguments=lambda size: 0, workloads={'sizes': [1]})", "Did you mean sizes?"),
    ("job = waiting_job([1], arguments=lambda: 1 / 0)", "ZeroDivisionError: division by zero"),
    ("job = waiting_job([1], reference=lambda x: {'z': x})", "reference returns z"),
    ("job = waiting_job([1], reference=lambda x: {'y': x[:3]})", "shape (3,)"),
    ("job = waiting_job([1], tolerance=-1)", "a tolerance must be"),
    ("job = waiting_job([1], compare=lambda one: True)", "compare(actual, expected) raised TypeError"),
    ("job = waiting_job([1], needs=lambda: {'thread': 1})", "Did you mean threads?"),
    (kernel_of("#define LIST float *y\nvoid twice(LIST) {}"), "cannot be called with the job's arguments"),
    (kernel_of("#define LIST int y, int x, int n\nvoid twice(LIST) {}", "k.cpp"), "cannot be called"),
    (arguments_with("{'y': np.zeros(1024, 'f')}"), "reference returns y, but that argument is not an output. Mark it"),
    (arguments_with("{'y': np.zeros(1024, 'f')}").replace("[1],", "[1], reference=lambda x: x,"), "but no output"),
    (arguments_with("{'x': tt.Out(np.zeros(1024, 'f'))}"), "const float *x, which it cannot write"),
    (arguments_with("{'y': tt.InOut(1024)}"), "tt.InOut takes an array, such as np.zeros(n), but y has an int"),
    (arguments_with("{'x': __import__('scipy.sparse').sparse.eye(3)}"), "Pass its parts"),
    ("job = waiting_job([1], arguments=lambda: None)", "in the kernel's order, not None."),
    ("tt.CKernel(KERNELS / 'src' / 'wait.cu', 'twice')", f"Did you mean {KERNELS}/wait.c?"),
    ("tt.CKernel('twice', KERNELS / 'wait.c')", "its file first and its name second"),
    ("tt.CKernel((KERNELS / 'wait.c').read_text(), 'twice')", "Save the code in a file"),
    ("tt.CKernel('a' * 5000, 'twice')", "cannot be read: File name too long"),
    ("tt.Space({'A': [1]}, where=['A > 0 && A < 2'])", "Write and for &&"),
    ("tt.Ckernel", "Did you mean CKernel?"),
    ("waiting_job([1], workload={})", "Did you mean workloads?" if sys.version_info < (3, 13) else PYTHONS_HINT),
    ("mine = waiting_job([1])", "Add the line: job = mine"),
    ("job = (", "line 4"),
    ("job = undefined", "line 4: NameError"),
    ("job = 3", "must define `job`"),
]


@pytest.mark.parametrize(("body", "message"), BAD_JOBS)
def test_a_bad_job_is_status_2_with_its_place_and_cause(tmp_path, body, message):
    done = CliRunner().invoke(app, ["tune", str(job_file(tmp_path, body)), "--db", str(tmp_path / "t.db")])

    assert (done.exit_code, done.stdout) == (2, ""), done.output
    assert f"error: {tmp_path}/job.py: " in done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "0"], "budget must be"),
        (["--time-limit", "nan"], "time_limit must be"),
        (["--strategy", "randm"], "Did you mean random?"),
        (["--devices", "7"], "0 ("),
        (["--devices", "first"], "--devices must be"),
        (["--db", "."], "is a folder"),
    ],
)
def test_a_bad_flag_is_status_2(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)

    done = CliRunner().invoke(app, ["tune", str(job_file(tmp_path, "job = waiting_job([1])")), *flags])

    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [("job", "Did you mean job.py?"), ("k.cu", "k.cu is a kernel, not a job"), ("t.db", "A store goes after --db")],
)
def test_a_file_that_is_no_job_is_named_for_what_it_is(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    job_file(tmp_path, "job = waiting_job([1])"), written(tmp_path / "k.cu", "void f() {}"), run_sql("t.db", "VACUUM")

    done = CliRunner().invoke(app, ["tune", given])

    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("start", "dtype", "warning"),
    [
        ("#define A 4\n", "u1", "its own #define A"),
        ("", "i8", "the raw bytes of the int64 array x. Convert that with .astype(np.uint8)"),
        ("#ifndef A\n#define A 4\n#endif\n", "u1", ""),
    ],
)
def test_a_job_that_runs_but_not_as_meant_draws_one_warning(tmp_path, start, dtype, warning):
    written(tmp_path / "k.c", start + "void f(int *y, const unsigned char *x) { *y = A * *x; }")
    body = f"""
        arguments = {{"y": tt.Out(np.zeros(1, "i4")), "x": np.ones(8, {dtype!r})}}
        job = tt.Job(tt.CKernel("k.c", "f"), tt.Space({{"A": [1]}}), workloads={{"n": [1, 2]}}, arguments=arguments)
    """

    done = CliRunner().invoke(app, ["tune", str(job_file(tmp_path, body)), "--dry-run", "--json"])

    assert [warning in each for each in json.loads(done.stdout)["warnings"]] == [True] * bool(warning)


@pytest.mark.parametrize(("each", "screened", "builds"), [(False, 2, 1), (True, 1, 2)])
def test_with_each_a_dry_run_screens_only_what_no_workload_can_use(tmp_path, each, screened, builds):
    written(tmp_path / "k.c", "void f(int *y) { *y = A; }")
    body = f"""
        space, arguments = tt.Space({{"A": [1, 2, 5]}}, where="n % A == 0"), {{"y": tt.Out(np.zeros(1, "i4"))}}
        job = tt.Job(tt.CKernel("k.c", "f"), space, workloads={{"n": [3, 4]}}, each={each}, arguments=arguments)
    """

    found = json.loads(CliRunner().invoke(app, ["tune", str(job_file(tmp_path, body)), "--dry-run", "--json"]).stdout)

    assert (found["screened"], found["builds"]) == (screened, builds)


def test_an_integer_accumulator_given_as_an_output_is_told_to_be_in_out(tmp_path):
    source = written(tmp_path / "k.c", "void count(unsigned *bins) { bins[0] += A; }")
    job = tt.Job(tt.CKernel(source, "count"), tt.Space({"A": [1]}), arguments={"bins": tt.Out(np.zeros(4, "u4"))})

    assert "If the kernel adds into bins" in tt.tune(job).trials[0].detail


def test_the_version_and_a_help_with_whole_sentences_are_shown():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"truetune {tt.__version__}\n"
    assert "CSV or T4." in " ".join(CliRunner().invoke(app, ["-h"]).stdout.split())


def test_running_out_of_memory_is_said_in_words(tmp_path):
    job = job_file(tmp_path, "job = waiting_job([1])\ndef fail(*_): raise MemoryError\njob.kernel.backend = fail")

    done = CliRunner().invoke(app, ["tune", str(job), "--dry-run"])

    assert (done.exit_code, done.stderr) == (2, "error: out of memory\n")


def contents(path):
    """Return a store's rows but for the jobs' own, which note each use; or its bytes, if it cannot be read."""
    with closing(sqlite3.connect(path)) as sql, suppress(sqlite3.DatabaseError):
        return [row for row in sql.iterdump() if not row.startswith('INSERT INTO "jobs"')]
    return path.read_bytes()


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript(statement)


@pytest.fixture(scope="module")
def sound_store(tmp_path_factory):
    tt.tune(waiting_job([1]), db=(db := tmp_path_factory.mktemp("sound") / "t.db"))
    return db.read_bytes()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda db: db.write_bytes(b"not a database" * 100), "damaged"),
        (lambda db: db.write_bytes(db.read_bytes()[:9000]), "damaged"),
        (lambda db: run_sql(db, "UPDATE rounds SET samples = '{'"), "damaged"),
        (lambda db: run_sql(db, "PRAGMA user_version = 99"), "newer truetune"),
        (lambda db: run_sql(db, "PRAGMA application_id = 0"), "another program's"),
    ],
)
def test_an_unusable_store_is_refused_and_left_as_it_is(tmp_path, sound_store, spoil, message):
    db = tmp_path / "t.db"
    arguments = ["tune", str(job_file(tmp_path, "job = waiting_job([1])")), "--db", str(db)]
    db.write_bytes(sound_store)
    spoil(db)
    before = contents(db)

    done = CliRunner().invoke(app, arguments)

    assert (done.exit_code, contents(db)) == (2, before)
    assert message in done.stderr
