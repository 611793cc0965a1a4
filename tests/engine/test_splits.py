"""A job with neither a reference nor a default has only its configs' agreement to go by."""

import numpy as np
import pytest
from jobs import statuses, written
from scripted import ScriptedKernel

import truetune as tt
from truetune.engine.session.engine import Engine
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.store import Store

SOURCE = """
    void k(float *y, const float *x, int n) {
      y[0] = 0;
      for (int i = 0; i < END; i++) y[0] += x[i];
    }"""


def arguments(n):
    return {
        "y": tt.Out(np.empty(1, np.float32)),
        "x": np.random.default_rng(0).standard_normal(n, np.float32),
        "n": np.int32(n),
    }


@pytest.fixture
def job(tmp_path):
    """A config is right only if its B divides n."""

    def job(*blocks, sizes=(320,), end="n / B * B", **options):
        kernel = ScriptedKernel(written(tmp_path / "k.c", SOURCE.replace("END", f"({end})")), "k")
        return tt.Job(kernel, tt.Space({"B": blocks}), workloads={"n": sizes}, arguments=arguments, **options)

    return job


@pytest.mark.parametrize("blocks", [(256, 128, 64, 32, 16), (64, 128, 256, 32, 16), (256, 64)], ids=str)
def test_a_split_gives_no_pick_and_names_the_elements_and_the_way_out(job, blocks):
    result = tt.tune(job(*blocks))

    assert result.best is None and "ok" not in statuses(result, "B").values()
    assert all("y[0]" in trial.detail for trial in result.trials)
    assert any("Give a reference" in each for each in result.warnings)


@pytest.mark.parametrize("blocks", [(256, 64, 32), (64, 256, 32), (64, 32, 256)], ids=str)
def test_a_lone_dissenter_is_dropped_wherever_it_stands(job, blocks):
    result = tt.tune(job(*blocks))

    assert statuses(result, "B") == {256: "wrong", 64: "ok", 32: "ok"} and result.verified == "agreement"


def test_configs_that_a_reference_for_some_outputs_refutes_make_no_split(tmp_path, monkeypatch):
    source = SOURCE.replace("void", "int").replace("END; i++) y[0] += x[i];", "n / B * B; i++) y[0] += x[i]; return 0;")
    kernel, space = ScriptedKernel(written(tmp_path / "k.c", source), "k"), tt.Space({"B": [256, 128, 512, 64, 32]})
    job = tt.Job(kernel, space, arguments=arguments(320), reference=lambda x: {"y": [x.sum()]})

    assert tt.tune(job, db=tmp_path / "t.db").best in ({"B": 64}, {"B": 32})

    built, build = [], Engine.build
    monkeypatch.setattr(Engine, "build", lambda engine, config: built.append(config["B"]) or build(engine, config))

    assert tt.tune(job, db=tmp_path / "t.db").best in ({"B": 64}, {"B": 32})
    assert set(built) == {64, 32}  # a rerun does not try the refuted ones again


def test_a_split_ends_once_the_wrong_configs_leave_the_space(job, tmp_path):
    db = tmp_path / "t.db"
    assert [tt.tune(job(64, 32, 128, 256), db=db).best for _ in range(2)] == [None, None]

    assert tt.tune(job(64, 32, 256), db=db).best in ({"B": 64}, {"B": 32})


def test_a_stored_pick_falls_when_the_space_grows_into_a_split(job, tmp_path):
    assert tt.tune(job(256, 128), db=tmp_path / "t.db").best

    assert tt.tune(job(256, 128, 64, 32, 16), db=tmp_path / "t.db").best is None


def test_with_each_only_the_workload_that_is_split_has_no_pick(job):
    result = tt.tune(job(256, 128, 64, 32, sizes=(320, 512), each=True))

    assert {pick.label: pick.best is None for pick in result.picks} == {"n=320": True, "n=512": False}


def test_check_fails_a_pick_once_an_edit_splits_the_configs(job, tmp_path):
    tt.tune(job(256, 128, 64, 32, end="n + B * (n < 0)"), db=tmp_path / "t.db")

    with Store(tmp_path / "t.db", read_only=True) as store:
        (checked,) = Session(store).check(job(256, 128, 64, 32), Options())

    assert checked.status == "wrong"
