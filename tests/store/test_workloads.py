"""A kernel's nearest stored keys are found without reading the others."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from truetune.core.config import Config
from truetune.core.record import JobInfo, Pick
from truetune.store import Store, workloads
from truetune.store.workloads import Wanted, distance

points = st.fixed_dictionaries({"m": st.integers(0, 5000), "n": st.integers(0, 64), "kind": st.sampled_from("ab")})


def add(store, key, point, request="r", source="s", has_pick=True):
    info = JobInfo("k", "GPU", workloads={Config(point).label: point}, source=source, parts={"source": request})
    with store.tuning(str(key), info) as job:
        job.set_pick(Pick(Config(P=key) if has_pick else None, "faster"))


def nearest(store, point, count):
    return store.nearest(Wanted("k", "GPU", "s", point, "r"), count)


@given(st.lists(points, max_size=30), points)
def test_the_nearest_are_those_that_a_full_scan_finds(stored, point):
    with Store() as store:
        for key, each in enumerate(stored):
            add(store, key, each)
        found = [distance(point, each) for _, each in nearest(store, point, 3)]

    assert found == sorted(distance(point, each) for each in stored)[:3]


def test_a_job_needs_the_source_and_a_pick_and_one_for_the_same_request_goes_first():
    with Store() as store:
        for key, facts in enumerate([{}, {"request": "other"}, {"source": "edited"}, {"has_pick": False}]):
            add(store, key, {"n": 8}, **facts)

        assert [job.record().pick.best["P"] for job, _ in nearest(store, {"n": 8}, 8)] == [0, 1]


def test_few_of_many_keys_are_looked_at(monkeypatch):
    looked_at = []
    monkeypatch.setattr(workloads, "distance", lambda *pair: looked_at.append(pair) or distance(*pair))
    with Store() as store:
        for key, (m, n) in enumerate(product(range(1, 501), (1024, 4096))):
            add(store, key, {"m": m, "n": n})

        assert [each["m"] for _, each in nearest(store, {"m": 300, "n": 4096}, 3)] == [300, 301, 299]
    assert len(looked_at) < 10
