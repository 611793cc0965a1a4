"""`truetune check` passes a sound pick, and says why it fails one."""

import json
import os
import shutil
import subprocess
from subprocess import PIPE

import pytest
from jobs import KERNELS, command, job_file
from stores import run

from truetune.core.trial import Round
from truetune.store import Store

SOURCE = (KERNELS / "wait.c").read_text()
JOB = "job = doubling_job(ScriptedKernel('k.c', 'twice'), {{'MICROS': {micros}}}, {options})"
MICROS = [2000, 200, 900, 1100, 1300, 1500]


def write(folder, extra="", micros=MICROS, options=""):
    (folder / "k.c").write_text(SOURCE.replace("#ifdef EXTRA", f"{extra}\n#ifdef EXTRA"))
    job_file(folder, JOB.format(micros=micros, options=options))


def tune(folder, **job):
    write(folder, **job)
    assert run("tune", folder / "job.py", "--db", folder / "t.db").exit_code == 0


def check(folder):
    done = run("check", folder / "job.py", "--db", folder / "t.db", "--json")
    found = json.loads(done.stdout)
    assert done.exit_code == (0 if found["ok"] else 1)
    return found


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tune(folder := tmp_path_factory.mktemp("tuned"))
    return folder


@pytest.fixture
def tuned(original, tmp_path):
    shutil.copy(original / "t.db", tmp_path)
    return tmp_path


def test_an_unchanged_job_passes_on_a_few_configs_and_the_store_is_untouched(original):
    before = (original / "t.db").read_bytes()

    found = check(original)

    assert (found["status"], found["pick"], found["changed"]) == ("ok", {"MICROS": 200}, False)
    assert (found["verified"], len(found["compared"]), found["compared"][0]) == ("reference", 4, {"MICROS": 2000})
    assert (original / "t.db").read_bytes() == before


@pytest.mark.parametrize(
    ("extra", "status", "said"),
    [
        ("y[0] = 2 * x[0];", "ok", "it passes"),
        ("if (MICROS == 200) y[7] += 1;", "wrong", "y[7]"),
        ("y[7] += 1;", "wrong", "y[7]"),
        ("#if MICROS == 200\n#error too narrow\n#endif", "build_failed", "too narrow"),
        ("if (MICROS == 200) *(volatile int *)0 = 1;", "crashed", "SIGSEGV"),
        ("if (MICROS == 200) micros = 12000;", "lost", "x as fast"),
    ],
)
def test_the_last_pick_is_judged_after_the_source_changes(tuned, extra, status, said):
    write(tuned, extra)

    found = check(tuned)

    assert (found["status"], found["pick"], found["changed"]) == (status, {"MICROS": 200}, True)
    assert said in found["detail"]


def test_a_lead_that_a_noisy_tuning_could_not_rule_out_is_no_loss(tuned):
    with Store(tuned / "t.db") as store:
        (job,) = store.jobs()
        record = job.record()
        samples = {trial.variant: [trial.config["MICROS"] * 1e-6] * 9 for trial in record.trials}
        pick = next(trial.variant for trial in record.trials if trial.config == record.pick.best)
        samples[pick] = [2e-4] * 7 + [1.0] * 2
        job.add_rounds([Round("", "0", record.baseline.variant, samples)])
    write(tuned, "if (MICROS == 200) micros = 12000;")

    found = check(tuned)

    assert found["ok"]
    assert any("when it was tuned" in warning for warning in found["warnings"])


def test_a_default_that_broke_is_only_a_warning(tuned):
    write(tuned, "if (MICROS == 2000) y[7] += 1;")

    found = check(tuned)

    assert found["ok"]
    assert any("MICROS=2000 now fails (wrong)" in warning for warning in found["warnings"])


@pytest.mark.parametrize("micros", [[100, 1500], [1500, 100]], ids=["the default", "another"])
def test_a_workload_on_which_the_default_now_crashes_still_counts_for_the_pick(tmp_path, micros):
    job = {"micros": micros, "options": "workloads={'n': [64, 128]}"}
    tune(tmp_path, **job)
    write(tmp_path, "if (n == 128) *(volatile int *)0 = 1;", **job)

    found = check(tmp_path)

    assert (found["status"], found["detail"][:9]) == ("crashed", "on n=128,")


def test_a_pick_that_left_the_space_fails_and_the_text_says_why(tuned):
    write(tuned, micros=[2000, 900])

    done = run("check", tuned / "job.py", "--db", tuned / "t.db")

    assert done.exit_code == 1
    assert "FAILED (not_in_space)" in done.stdout


def test_a_failed_check_does_not_pass_because_its_reader_has_left(tuned):
    write(tuned, micros=[2000, 900])
    reader, writer = os.pipe()
    os.close(reader)

    with open(writer, "wb") as closed:
        done = subprocess.run(command("check", "job.py", "--db", "t.db"), cwd=tuned, stdout=closed, stderr=PIPE)

    assert (done.returncode, done.stderr) == (1, b"")


def test_without_a_reference_a_kept_default_fails_once_all_others_differ_from_it(tmp_path):
    job = {"micros": [100, 1500, 2000], "options": "reference=None"}
    tune(tmp_path, **job)
    write(tmp_path, "if (MICROS == 100) y[7] += 1;", **job)

    assert check(tmp_path)["status"] == "wrong"


def test_a_job_that_was_never_tuned_is_bad_input(tuned):
    write(tuned, options="name='twise'")

    unknown, missing = (run("check", tuned / "job.py", "--db", tuned / name) for name in ("t.db", "none.db"))

    assert (unknown.exit_code, missing.exit_code) == (2, 2)
    assert "Did you mean twice?" in unknown.stderr
    assert not (tuned / "none.db").exists()
