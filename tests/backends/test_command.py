"""`tt.Command`: any program, through its arguments and environment."""

import os
import signal
import subprocess

import pytest
from jobs import command, first_is_default, job_file, statuses, written
from processes import is_running, wait_until

import truetune as tt

TOOK = r"took (\S+) ms"
# Starts a child, and a grandchild that leaves its session, its environment and its parent. Then it hangs.
SPAWNER = """
    if [ "$1" = hang ]; then
      sleep 600 & echo $! >> "$2"
      (env -i setsid sh -c 'echo $$ >> "$0"; exec sleep 600' "$2" &)
      echo $$ >> "$2"
      wait
    fi
    echo took 1000 ms
"""


def tuned(kernel, parameters, trial_timeout=None, **options):
    return tt.tune(tt.Job(kernel, first_is_default(parameters), **options), seed=0, jobs=1, trial_timeout=trial_timeout)


def test_a_built_program_is_timed_by_what_it_prints_and_checked_against_the_default(tmp_path):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        #if MODE == 3
        #error no such mode
        #endif
        int main(int argc, char **argv) {
          if (MODE == 4) abort();
          if (MODE == 5) return puts("nothing") < 0;
          printf("sum %.4f\\n", MODE == 2 ? 1.1 : 1 + MODE * 1e-4);
          printf("took %g ms\\n", atof(argv[1]) * atof(getenv("SIZE")) / (MODE + 1));
        }
    """
    build = ["cc", "-DMODE={MODE}", written(tmp_path / "main.c", source), "-o", "{build}/main"]
    kernel = tt.Command("{build}/main 50", build=build, env={"SIZE": "{n}"}, time=TOOK, unit="ms", output="stdout")

    result = tuned(kernel, {"MODE": range(6)}, workloads={"n": [4]}, tolerance=1e-3)

    expected = ["ok", "ok", "wrong", "build_failed", "crashed", "launch_failed"]
    assert statuses(result, "MODE") == dict(enumerate(expected))
    assert (result.best, result.speedup, result.verified) == ({"MODE": 1}, pytest.approx(2), "default")
    assert result.times == {"n=4": pytest.approx(0.1)}
    assert "line 1 of its output is 'sum 1.1000'" in next(t.detail for t in result.trials if t.status == "wrong")


def test_the_wall_clock_counts_without_a_pattern_and_nothing_is_called_verified():
    result = tt.tune(tt.Job(tt.Command("sleep {PAUSE}"), tt.Space({"PAUSE": [0.05]})), jobs=1)

    assert result.times[""] >= 0.05
    assert (result.job, result.verified) == ("sleep", "none")


def test_a_value_is_one_argument_and_never_meets_a_shell(tmp_path):
    value = f"a b; touch {tmp_path}/x $(touch {tmp_path}/x) {{TEXT}} '"
    script = written(tmp_path / "run.sh", 'printf "%s|%s|%s" "$#" "$1" "$TEXT" > "${0%/*}/seen"; echo took 500 ms')

    tuned(tt.Command(f"sh {script} {{TEXT}}", env={"TEXT": "{{{TEXT}}}"}, time=TOOK), {"TEXT": [value]})

    assert (tmp_path / "seen").read_text() == f"1|{value}|{{{value}}}"
    assert not (tmp_path / "x").exists()


def test_an_earlier_runs_file_cannot_pass_for_an_output_and_an_edit_makes_trials_stale(tmp_path):
    script = written(tmp_path / "run.sh", '[ "$1" = lazy ] || echo 42 > "$2"; echo took 500 ms')
    file = tmp_path / "answer"

    def run():
        kernel = tt.Command(["sh", script, "{HOW}", file], time=TOOK, output=file)
        return tt.tune(tt.Job(kernel, first_is_default({"HOW": ["full", "lazy"]})), db=tmp_path / "db", jobs=1)

    assert statuses(run(), "HOW") == {"full": "ok", "lazy": "unwritten"}
    assert run().measured == 0
    script.write_text(script.read_text().replace("42", "43"))
    assert run().measured == 2


def test_a_config_cannot_pass_by_what_another_left_in_the_output_file(tmp_path):
    script = written(tmp_path / "run.sh", 'printf "$1" 1<> "$2"; echo took 500 ms')  # it does not empty the file first
    kernel = tt.Command(["sh", script, "{TEXT}", tmp_path / "answer"], time=TOOK, output=tmp_path / "answer")

    assert statuses(tuned(kernel, {"TEXT": ["1234", "12"]}), "TEXT") == {"1234": "ok", "12": "wrong"}

    assert not (tmp_path / "answer").exists()


def identity(file):
    status = file.lstat()
    return status.st_ino, status.st_mode, status.st_mtime_ns, file.read_bytes()


@pytest.mark.parametrize("is_link", [False, True])
def test_an_old_output_file_helps_no_config_and_is_left_as_it_was(tmp_path, is_link):
    script = written(
        tmp_path / "run.sh", 'if [ "$1" = touch ]; then touch "$2"; else printf "$1" 1<> "$2"; fi; echo took 5 ms'
    )
    file = old = written(tmp_path / "data" / "answer", "1234")
    old.chmod(0o640)
    if is_link:
        (file := tmp_path / "link").symlink_to(old)
    before = identity(file), identity(old)

    result = tuned(
        tt.Command(["sh", script, "{TEXT}", file], time=TOOK, output=file), {"TEXT": ["1234", "12", "touch", "99"]}
    )

    assert statuses(result, "TEXT") == {"1234": "ok", "12": "wrong", "touch": "wrong", "99": "wrong"}
    assert (identity(file), identity(old)) == before
    assert os.listdir(old.parent) == ["answer"]


def test_a_program_that_needs_its_output_file_to_exist_gets_one_without_the_answer(tmp_path):
    script = written(tmp_path / "run.sh", 'test -f "$2" && printf "$1" 1<> "$2" && echo took 5 ms')
    file = written(tmp_path / "answer", "1234")

    result = tuned(tt.Command(["sh", script, "{TEXT}", file], time=TOOK, output=file), {"TEXT": ["1234", "12", ""]})

    assert statuses(result, "TEXT") == {"1234": "ok", "12": "wrong", "": "unwritten"}
    assert (result.verified, file.read_text()) == ("default", "1234")


@pytest.mark.parametrize(("text", "verified"), [("3\n10\n2\n", "default"), ("2\n3\n10\n", "none")])
def test_a_program_that_works_in_place_starts_from_a_copy_of_the_file_each_time(tmp_path, text, verified):
    script = written(tmp_path / "run.sh", 'sort "$1" -o "$2" "$2" && echo took 5 ms')
    file = written(tmp_path / "list", text)

    result = tuned(tt.Command(["sh", script, "{HOW}", file], time=TOOK, output=file), {"HOW": ["-n", "-g", "-r"]})

    assert statuses(result, "HOW") == {"-n": "ok", "-g": "ok", "-r": "wrong"}
    assert (result.verified, file.read_text()) == (verified, text)


def test_an_old_output_file_comes_back_when_the_tuner_is_killed(tmp_path):
    file = written(tmp_path / "answer", "mine")
    written(tmp_path / "run.sh", ": > started; while :; do echo theirs > answer; done")
    job = job_file(tmp_path, "job = tt.Job(tt.Command('sh run.sh {V}', output='answer'), tt.Space({'V': [0]}))")

    with subprocess.Popen(command("tune", job), cwd=tmp_path, stderr=subprocess.DEVNULL) as tuner:
        try:
            wait_until((tmp_path / "started").exists, limit_s=60)
        finally:
            tuner.kill()

    wait_until(lambda: not list(tmp_path.glob(".answer*")), limit_s=60)
    assert file.read_text() == "mine"


def test_a_file_that_was_set_aside_when_the_machine_went_down_is_not_lost(tmp_path):
    file, kept = tmp_path / "answer", written(tmp_path / ".answer.truetune-kept", "mine")
    kernel = tt.Command(["sh", "-c", 'echo {V} > "$0"', file], output=file)

    tuned(kernel, {"V": [0]})
    assert (file.read_text(), kept.exists()) == ("mine", False)

    written(kept, "older")
    with pytest.raises(tt.InputError, match="was set aside as"):
        tuned(kernel, {"V": [0]})
    assert (file.read_text(), kept.read_text()) == ("mine", "older")


def test_a_config_that_is_wrong_in_only_one_timed_run_is_not_picked(tmp_path):
    text = 'echo >> "$0.$1"; [ "$1 $(wc -l < "$0.$1")" = "1 2" ] && echo sum 7 || echo sum 8; echo took "$1" ms'
    kernel = tt.Command(["sh", written(tmp_path / "run.sh", text), "{MS}"], time=TOOK, output="stdout")

    result = tuned(kernel, {"MS": [2, 1]})

    assert (statuses(result, "MS"), result.best) == ({2: "ok", 1: "unstable"}, {"MS": 2})


@pytest.mark.parametrize(
    ("time", "tolerance", "warning"),
    [(r": (\S+)", None, "matches every number"), (r"ms: (\S+)", (0, 100), "The tolerance accepts")],
)
def test_a_comparison_that_cannot_see_the_numbers_verifies_nothing(time, tolerance, warning):
    result = tuned(
        tt.Command("echo sum: {SUM} ms: 5", time=time, output="stdout"), {"SUM": [1, 2]}, tolerance=tolerance
    )

    assert result.verified == "none" and any(warning in each for each in result.warnings)


def test_the_whole_process_tree_dies_at_a_timeout(tmp_path):
    pids = tmp_path / "pids"
    kernel = tt.Command(["sh", written(tmp_path / "run.sh", SPAWNER), "{HOW}", pids], time=TOOK, unit="ms")

    result = tuned(kernel, {"HOW": ["end", "hang"]}, trial_timeout=2)

    assert statuses(result, "HOW") == {"end": "ok", "hang": "timeout"}
    assert list(map(is_running, pids.read_text().split())) == [False] * 6  # a timeout is tried twice


def test_the_whole_process_tree_dies_when_the_tuner_is_killed(tmp_path):
    pids = written(tmp_path / "pids", "")
    written(tmp_path / "run.sh", SPAWNER)
    job = job_file(tmp_path, "job = tt.Job(tt.Command('sh run.sh {HOW} pids'), tt.Space({'HOW': ['hang']}))")

    with subprocess.Popen(command("tune", job), cwd=tmp_path, stderr=subprocess.DEVNULL) as tuner:
        try:
            wait_until(lambda: len(pids.read_text().split()) == 3, limit_s=60)
            assert all(map(is_running, pids.read_text().split()))
        finally:
            os.kill(tuner.pid, signal.SIGKILL)

    wait_until(lambda: not any(map(is_running, pids.read_text().split())), limit_s=60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run": "echo {TILES}"}, "Did you mean TILE"),
        ({"run": "no-such-program {TILE}"}, "not an executable"),
        ({"run": "echo {TILE} | cat"}, "no shell runs it"),
        ({"run": "echo '{TILE}"}, "cannot be split"),
        ({"run": ""}, "must be a command"),
        ({"run": "{build}/a"}, "no build command"),
        ({"run": "./a", "build": "make"}, "must write into the folder"),
        ({"run": "true", "time": "took .* s"}, "must have one group"),
        ({"run": "true", "time": "("}, "not a regular expression"),
        ({"run": "true", "unit": "min"}, "not a unit of time"),
        ({"run": "true", "env": ["TILE"]}, "env must map"),
        ({"run": "true", "sources": "missing"}, "does not exist"),
    ],
)
def test_a_command_that_cannot_work_is_refused_with_the_way_out(arguments, message):
    with pytest.raises(tt.InputError, match=message):
        tuned(tt.Command(**arguments), {"TILE": [1]})


def test_a_reference_is_refused_rather_than_ignored():
    with pytest.raises(tt.InputError, match="takes no arguments= or reference="):
        tuned(tt.Command("echo {TILE}", output="stdout"), {"TILE": [1]}, reference=dict)
