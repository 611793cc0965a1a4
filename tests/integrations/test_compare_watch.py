"""`truetune compare --watch`."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest
from candidates import OLD, ON_GPU, candidate, cases_made, environment, old
from jobs import command, written

from truetune.workers import reads


@contextmanager
def watching(folder, *words, **options):
    """Give a function that waits for the next line."""
    line = ["timeout", "120", *command("compare", *words, "--watch")]
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, text=True, env=environment(), **options) as process:
        try:
            yield process.stdout.readline
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_each_save_is_judged_whatever_became_of_the_last_one(tmp_path):
    old(tmp_path)
    new = candidate(tmp_path / "new.py", 100)

    with watching(tmp_path, "old.py:f", "new.py:f") as line:
        assert line().startswith("v1  faster: 3.99")
        written(new, "def f(x:")
        assert "v2  wrong: (launch_failed) it raised SyntaxError" in line()
        candidate(new, top="os.abort()")
        assert "v3  wrong: (crashed)" in line()
        candidate(new, 200)
        assert "[0.50x v1; the best is v1 at 3.99" in line()
        assert cases_made(tmp_path) == 3

        candidate(new, first="os.mkdir('hung'); time.sleep(99)")
        while not (tmp_path / "hung").exists():
            time.sleep(0.02)
        candidate(new, 50)  # a save does not wait for the hang to end
        assert "v5  faster" in (last := line()) and "the best so far" in last


def test_an_edit_of_any_file_that_a_side_read_is_seen(tmp_path):
    scale = written(tmp_path / "data/scale.txt", "1")
    scaled = OLD.replace("f(x)", "f(x, scale)").replace("np.sin(x)", "np.sin(x) * scale")
    old(tmp_path, scaled.replace('{"x"', '{"scale": float(open(os.path.join("data", "scale.txt")).read()), "x"'))
    candidate(tmp_path / "new.py", 100, "np.sin(x) * helper.SCALE", top="import helper; open('log', 'a+').write('.')")

    with watching(tmp_path, "old.py:f", "new.py:f", "--json") as line:

        def verdict():
            return json.loads(line())["verdict"]

        assert verdict() == "wrong"
        helper = written(tmp_path / "helper.py", "SCALE = 1")
        assert verdict() == "faster"
        before = helper.stat()
        written(helper, "SCALE = 2")
        os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))  # so its bytecode seems current
        assert verdict() == "wrong"
        written(scale, "2")
        last = json.loads(line())
        assert (last["verdict"], last["version"], last["change"]) == ("faster", 4, None)


def test_an_edit_of_a_file_that_the_sides_may_also_write_is_seen_for_every_candidate(tmp_path):
    """A library that they load is such a file, since they may have built it."""
    scale, read = written(tmp_path / "scale.txt", "1"), "float(open('scale.txt', 'r+').read())"
    old(tmp_path, f"{OLD}\nunused = {read}")
    for name in "ab":
        candidate(tmp_path / f"{name}.py", 100, f"np.sin(x) * {read}")

    with watching(tmp_path, "old.py:f", "a.py:f", "b.py:f") as line:
        assert line().startswith("a.py:f v1  faster") and line().startswith("b.py:f v1  faster")
        written(scale, "2")
        for name, said in zip("ab", sorted([line(), line()]), strict=True):  # either may notice the edit first
            assert said.startswith(f"{name}.py:f v2  wrong") and "the old side has changed" in said


def test_a_file_that_a_side_looked_for_or_listed_is_seen_to_come_and_go(tmp_path):
    """The old side also adds to the folder that it lists, which is no edit."""
    (tmp_path / "data").mkdir()
    scale = "1 + os.path.exists('flag') + len(glob.glob('data/*.npy'))"
    logs = "open(f'data/{time.time_ns()}.log', 'w').close()"
    old(tmp_path, f"import glob\nSCALE = {scale}\n{logs}" + OLD.replace("np.sin(x)", "np.sin(x) * SCALE"))
    candidate(tmp_path / "new.py", 100)

    with watching(tmp_path, "old.py:f", "new.py:f") as line:
        assert line().startswith("v1  faster")
        (tmp_path / "flag").mkdir()
        assert line().startswith("v2  wrong")
        (tmp_path / "flag").rmdir()
        assert line().startswith("v3  faster")
        written(tmp_path / "data/a.npy", "")
        assert line().startswith("v4  wrong")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_another_program_rebuilds_during_a_verdict_is_judged_again(tmp_path):
    for scale in 1, 2:
        source = written(tmp_path / "scale.c", f"int scale(void) {{ return {scale}; }}")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / f"{scale}.so"], check=True)
    old(tmp_path)
    waits = "os.makedirs('loaded', exist_ok=True)\nwhile os.system('test -e 2.so') == 0: time.sleep(0.02)"
    top = f"import ctypes; S = ctypes.CDLL('./1.so').scale()\n{waits}"
    candidate(tmp_path / "new.py", 100, "np.sin(x) * S", top=top)

    with watching(tmp_path, "old.py:f", "new.py:f") as line:
        while not (tmp_path / "loaded").exists():
            time.sleep(0.02)
        (tmp_path / "2.so").replace(tmp_path / "1.so")
        assert line().startswith("v1") and line().startswith("v2  wrong")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_a_side_builds_itself_is_no_edit(tmp_path):
    written(tmp_path / "scale.c", "int scale(void) { return 1; }")
    written(tmp_path / "build.sh", "cc -shared -fPIC scale.c -o $$.so && mv $$.so 1.so")
    old(tmp_path)
    top = "import ctypes; os.system('sh build.sh'); S = ctypes.CDLL('./1.so').scale()"
    new = candidate(tmp_path / "new.py", 100, "np.sin(x) * S", top=top)

    with watching(tmp_path, "old.py:f", "new.py:f") as line:
        assert line().startswith("v1  faster")
        time.sleep(1)  # in which a needless verdict would come
        written(new, "def f(x:")
        assert line().startswith("v2  wrong")


def test_both_sides_may_be_in_the_file_that_is_edited(tmp_path):
    def save(micros, old_text=OLD, end=""):
        old(tmp_path, f"{old_text}\ndef g(x):\n    spend({micros})\n    return np.sin(x)\n{end}")

    save(200)
    with watching(tmp_path, "old.py:f", "old.py:g", "--trial-timeout", "2") as line:
        assert line().startswith("v1  faster")
        save(200, end="time.sleep(99)")
        assert "v2  error: while old.py:f was loaded, it ran past its limit." in line()
        save(100)
        assert "[2.00x v1; the best so far" in line()
        save(100, OLD.replace("400", "800"))
        assert "[the old side has changed" in line()


@pytest.mark.gpu
def test_saves_are_judged_on_a_gpu(tmp_path):
    pytest.importorskip("torch")
    old(tmp_path, ON_GPU)
    new = written(tmp_path / "new.py", "f = lambda x: x + x")

    with watching(tmp_path, "old.py:f", "new.py:f") as line:
        assert "the speed of old" in line()
        written(new, "f = lambda x: x * 3")
        assert line().startswith("v2  wrong")
        written(new, "f = lambda x: (x * 4 + 0) / 2")
        assert line().startswith("v3  slower")


def test_a_nameless_file_in_a_workers_own_folder_is_not_watched(tmp_path, monkeypatch):
    """Making one opens the folder itself, which goes with the worker. That is no edit."""
    (own := tmp_path / "own").mkdir()
    monkeypatch.setenv("TMPDIR", str(own))

    with reads.journaled(tmp_path / "journal"), tempfile.TemporaryFile(dir=own):
        written(tmp_path / "data.txt", "1").read_text()

    assert list(reads.collect(tmp_path / "journal").read) == [str(tmp_path / "data.txt")]


def test_a_compilers_cached_files_are_not_counted_among_those_watched(tmp_path):
    cached = written(tmp_path / "cache" / ("A2" * 26) / "kernel.json", "{}")
    written(tmp_path / "old.py", "import numpy as np\narguments = {'x': np.arange(9.0)}\ndef f(x): return -x")
    written(tmp_path / "new.py", f"open({str(cached)!r}).close()\ndef f(x): return -x")

    with watching(tmp_path, "old.py:f", "new.py:f", stderr=subprocess.STDOUT) as line:
        assert next(each for each in iter(line, "") if "Watching" in each).startswith("Watching 2 files")
