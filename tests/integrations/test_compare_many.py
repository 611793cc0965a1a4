"""Many candidates in one command."""

import json
import signal
import subprocess

import pytest
from candidates import OLD, ON_GPU, candidate, cases_made, environment, old
from jobs import command, written
from stores import run

from truetune.engine import comparing


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old(tmp_path)
    return tmp_path


def judged(*words):
    done = run("compare", "old.py:f", *words, "--json")
    return done.exit_code, [json.loads(line) for line in done.stdout.splitlines()]


def test_each_gets_its_own_verdict_in_order_from_cases_that_are_made_once(folder):
    written(folder / "helper.py", "scale = 1")
    candidate(folder / "hangs.py", first="os.mkdir(f'hung{os.getpid()}'); time.sleep(99)")
    candidate(folder / "spoils.py", top="import helper; helper.scale = 2; np.sin = np.cos")
    candidate(folder / "crashes.py", top="print('{'); os.abort()")
    candidate(folder / "quick.py", 100, "np.sin(x) * helper.scale", top="import helper")
    news = ["hangs.py:f", "spoils.py:f", "crashes.py:f", "quick.py:g", "quick.py:f"]

    status, lines = judged(*news, "--jobs", 3, "--trial-timeout", 1)

    assert (status, [each["new"] for each in lines]) == (1, news)
    assert [each["verdict"] for each in lines] == ["wrong", "wrong", "wrong", "error", "faster"]
    assert [each["trials"][1]["status"] for each in lines[:3]] == ["timeout", "wrong", "crashed"]
    assert "does not define g" in lines[3]["detail"]
    assert (cases_made(folder), len(list(folder.glob("hung*")))) == (3, 1)


def test_two_that_build_to_one_path_are_each_judged_by_their_own_code(folder):
    builds = """
import ctypes, subprocess
subprocess.run("cc -shared -fPIC -x c - -o k{0}.tmp", shell=True, input=b"int scale() {{ return {0}; }}", check=True)
def wait_for(name):
    for _ in range(0 if os.path.exists("met") else 2000):
        if os.path.exists(name): break
        time.sleep(0.01)
if {0} == 2: wait_for("built1")  # so the wrong one's build comes last, and both load it
os.rename("k{0}.tmp", "k.so"); open("built{0}", "w").close()
wait_for("built2")
scale = ctypes.CDLL("./k.so").scale(); open("met", "w").close()
"""
    for name, scale in ("right.py", 1), ("wrong.py", 2):
        candidate(folder / name, returns="np.sin(x) * scale", top=builds.format(scale))

    _, lines = judged("wrong.py:f", "right.py:f", "--jobs", 2)

    assert [each["verdict"] == "wrong" for each in lines] == [True, False]


def test_a_hang_inside_an_autotuner_is_not_taken_for_compiling(folder):
    autotuner = "def run(): synchronize()\ndef synchronize(): time.sleep(99)"
    candidate(
        folder / "a.py", first="run()", top=f"exec(compile({autotuner!r}, '/triton/runtime/autotuner.py', 'exec'))"
    )

    _, (line,) = judged("a.py:f", "--trial-timeout", 0.5)

    assert line["trials"][1]["status"] == "timeout"


def test_the_ranking_puts_the_fastest_first_and_lets_equals_share_a_rank(folder):
    for name, micros, returns in ("a", 800, "np.sin(x)"), ("b", 50, "x + 0"), ("c", 100, "np.sin(x)"):
        candidate(folder / f"{name}.py", micros, returns)

    done = run("compare", "old.py:f", "a.py:f", "b.py:f", "c.py:f", "c.py:f")

    rows = [line.split()[:3] for line in done.stdout.partition("\nrank ")[2].splitlines()[1:]]
    assert rows == [["1", "c.py:f", "faster"]] * 2 + [["3", "a.py:f", "slower"], ["b.py:f", "wrong"]]


def test_an_old_side_that_fails_is_one_error(folder):
    old(folder, OLD.replace("np.sin(x)", "1 / 0"))
    candidate(folder / "a.py")

    done = run("compare", "old.py:f", "a.py:f", "a.py:f", "--jobs", 2)

    assert (done.exit_code, done.stdout, done.stderr.count("old cannot serve")) == (2, "", 1)


def test_none_is_timed_while_another_runs_and_each_has_its_own_folder_for_extensions(folder):
    note = "open(f'folder{os.getpid()}', 'w').write(os.environ['TORCH_EXTENSIONS_DIR'])"
    busy = f"{note}\nif not os.path.exists('was busy'):\n"
    busy += "    os.mkdir('busy'); time.sleep(1); os.rename('busy', 'was busy')"
    candidate(folder / "busy.py", returns="x + 0", top=busy)
    counts = "calls.append(0); assert len(calls) < 15 or not os.path.exists('busy')"  # later calls are timed
    candidate(folder / "timed.py", 100, first=counts, top=f"{note}; calls = []")

    _, lines = judged("busy.py:f", "timed.py:f", "--jobs", 2)

    assert [each["verdict"] for each in lines] == ["wrong", "faster"]
    assert len({each.read_text() for each in folder.glob("folder*")}) == 2


def test_one_is_timed_while_another_compiles_which_then_waits_for_its_turn(folder, monkeypatch):
    monkeypatch.setattr(comparing, "_is_timed_beside_compilers", lambda device: True)
    written(folder / "make", "#!/bin/sh\nfor _ in $(seq 400); do [ -e timing ] && exit; sleep .05; done; exit 1")
    (folder / "make").chmod(0o755)
    compiles = "import subprocess; subprocess.run(['./make'], check=True); open('compiled', 'w').close()"
    candidate(folder / "compiles.py", 200, top=compiles)
    script = "if len(calls) == 15: os.mkdir('timing'); time.sleep(0.5); open('seen', 'w').write(str(os.listdir()))"
    candidate(folder / "timed.py", 100, first=f"calls.append(0)\n    {script}", top="calls = []")

    status, lines = judged("compiles.py:f", "timed.py:f", "--jobs", 2)

    assert (status, [each["verdict"] for each in lines]) == (0, ["faster", "faster"])
    assert "'compiled'" not in (folder / "seen").read_text()


def test_one_that_lacks_memory_beside_others_is_judged_again_alone(folder):
    candidate(folder / "b.py", returns="x + 0")
    needs_room = "if len(os.listdir('tries')) < 2: os.mkdir(f'tries/{os.getpid()}'); raise MemoryError"
    candidate(folder / "a.py", 100, first=needs_room)
    (folder / "tries").mkdir()

    _, lines = judged("a.py:f", "b.py:f", "--jobs", 2)

    assert [each["verdict"] for each in lines] == ["faster", "wrong"]


def test_an_interrupt_loses_no_verdict(folder):
    candidate(folder / "a.py", returns="x + 0")
    candidate(folder / "hangs.py", first="time.sleep(99)")
    words = "compare", "old.py:f", "a.py:f", "hangs.py:f", "a.py:g", "--json", "--jobs", "1"

    with subprocess.Popen(command(*words), stdout=subprocess.PIPE, env=environment()) as process:
        first = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGINT)

    assert (first["new"], first["verdict"], process.returncode) == ("a.py:f", "wrong", 130)


@pytest.mark.gpu
def test_triton_candidates_share_a_gpu(folder):
    pytest.importorskip("triton")
    old(folder, ON_GPU)
    source = """
        import torch, triton, triton.language as tl
        @triton.jit
        def double(x, y):
            at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
            {first}
            tl.store(y + at, tl.load(x + at) * 2)
        def f(x):
            double[(len(x) // 1024,)](x, y := torch.empty_like(x))
            return y
    """
    firsts = {"ok": "pass", "crashed": "at = at.to(tl.int64) * 2**33", "unwritten": "at = at // 2 * 2"}
    firsts["timeout"] = "while tl.load(x, volatile=True) < 1e30: tl.store(y, 0.0)"
    for name, first in firsts.items():
        written(folder / f"{name}.py", source.format(first=first))

    _, lines = judged(*(f"{name}.py:f" for name in (*firsts, "ok")), "--trial-timeout", 1)

    assert [each["verdict"] == "wrong" for each in lines] == [False, True, True, True, False]
    assert [lines[index]["trials"][1]["status"] for index in (1, 3)] == ["crashed", "timeout"]
    assert lines[0]["speedup"] == pytest.approx(lines[4]["speedup"], rel=0.1)
