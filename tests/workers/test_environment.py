"""A user's program gets the user's environment."""

import json
import os
import sys

import pytest
from jobs import written

import truetune as tt

NOTE = """
    import json, sys, beside
    variables = open("/proc/self/environ").read().split("\\0")[:-1]  # as given, before Python adds to them
    json.dump(dict(each.split("=", 1) for each in variables), open(sys.argv[1], "w"))
    """


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("own", [{}, {"OPENBLAS_NUM_THREADS": "7", "MALLOC_TRIM_THRESHOLD_": "9", "LC_CTYPE": "C"}])
def test_both_commands_see_the_users_variables_and_no_others(tmp_path, monkeypatch, own):
    for name in ("LC_ALL", "LC_CTYPE", "PYTHONSAFEPATH"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (own | {"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"}).items():
        monkeypatch.setenv(name, value)
    written(tmp_path / "beside.py", "")
    program = [sys.executable, written(tmp_path / "note.py", NOTE)]
    command = tt.Command(
        [*program, tmp_path / "run"], build=[*program, tmp_path / "build", "{build}"], env={"V": "{V}"}
    )

    (trial,) = tt.tune(tt.Job(command, tt.Space({"V": [3]}))).trials

    assert (trial.status, trial.detail) == ("ok", "")
    for stage in ("build", "run"):
        seen = json.loads((tmp_path / stage).read_text())
        assert seen == {**os.environ, "V": "3", "TMPDIR": seen["TMPDIR"]}
