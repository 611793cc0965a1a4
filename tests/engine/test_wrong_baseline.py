"""What follows once the reference has shown the baseline wrong on inputs that the job does not give."""

import json

import numpy as np
import pytest
from jobs import first_is_default, statuses, written
from scripted import ScriptedKernel
from stores import run

import truetune as tt
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session

SOURCE = """
    #include <stdio.h>
    #include <stdlib.h>
    void relu(float *y, const float *x, int n) {{
      char micros[9];
      sprintf(micros, "%d", {micros});
      setenv("SCRIPTED_MICROS", micros, 1);
      for (int i = 0; i < n; i++) y[i] = ({right}) && x[i] < 0 ? 0 : x[i];
    }}"""


def positive(n=64):
    x = np.random.default_rng(0).random(n, np.float32) + 1
    return {"y": tt.Out(x), "x": x, "n": np.int32(n)}


@pytest.fixture
def db(tmp_path):
    return tmp_path / "t.db"


@pytest.fixture
def relu(tmp_path):
    def relu(right, micros="1000 >> V", variants=(0, 1), **options):
        """The configs for which `right` is false drop the ReLU. V=0 is the default."""
        kernel = ScriptedKernel(written(tmp_path / "k.c", SOURCE.format(right=right, micros=micros)), "relu")
        space = first_is_default({"V": list(variants)})
        return tt.Job(kernel, space, arguments=positive, reference=lambda x: np.maximum(x, 0), **options)

    return relu


def checked(job, db):
    with open_session(db) as session:
        return session.check(job, Options())[0]


def test_a_wrong_default_fails_though_it_is_not_picked_and_is_no_fallback(relu, db):
    result = tt.tune(relu("V"), db=db)

    assert (result.verdict, statuses(result, "V")) == ("default_failed", {0: "wrong", 1: "ok"})
    assert "positive and negative" in result.trials[0].detail and "ranges=" in result.trials[0].detail
    (shipped,) = json.loads(run("export", db, "--format", "json").stdout)["jobs"]
    assert (shipped["default"], shipped["picks"][0]["wrong"]) == (None, [{"V": 0}])


def test_a_later_run_refuses_new_configs_with_the_same_fault(relu, db):
    tt.tune(relu("V == 1"), db=db)

    result = tt.tune(relu("V == 1", variants=range(4)), db=db)

    assert (result.best, result.reused) == ({"V": 1}, 2)


def test_check_judges_an_edited_job_as_a_tuning_would(relu, db):
    def after_an_edit(right, micros="1000 >> V"):
        return checked(relu(right, micros, variants=range(3)), db)

    assert tt.tune(relu("1", variants=range(3)), db=db).best == {"V": 2}

    shares_the_fault, loses_to_the_fault = after_an_edit("V == 1"), after_an_edit("V", "V ? 1000 >> V : 10")

    assert (shares_the_fault.status, loses_to_the_fault.status) == ("wrong", "ok")
    assert "V=0" in loses_to_the_fault.warnings[0]


def test_check_fails_a_kept_default_that_a_rival_shows_wrong(relu, db):
    def job(right):
        return relu(right, "1000 << V", workloads={"n": [64, 128]}, each=True)

    tt.tune(job("1"), db=db)

    assert checked(job("V"), db).status == "wrong"


def test_a_baseline_that_a_partial_reference_shows_wrong_splits_no_vote(tmp_path):
    source = SOURCE.format(right="V", micros="1000 >> V").replace("*y,", "*z, float *y,").replace("y[i]", "z[i] = y[i]")
    kernel = ScriptedKernel(written(tmp_path / "k.c", source), "relu")
    arguments = {"z": tt.Out(positive()["x"]), **positive()}
    job = tt.Job(kernel, tt.Space({"V": [0, 1]}), arguments=arguments, reference=lambda x: {"y": np.maximum(x, 0)})

    result = tt.tune(job)

    assert statuses(result, "V") == {0: "wrong", 1: "ok"}
