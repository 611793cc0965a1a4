"""After any edits and reruns, `tune`, `check`, `analyze` and `export` tell of the same configs."""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from tables import Pretend

import truetune as tt
from truetune.cli.results import chosen_records
from truetune.core.backend import Artifact, Device, Extra, Passed, Runner
from truetune.core.traits import Building, Checking, Cutoff, Hosting, Traits
from truetune.core.trial import Failure, Status
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.ship.picks import write_picks
from truetune.ship.shipment import shipments
from truetune.stats.summary import summarize
from truetune.store import Store

SECONDS = [(8, 8), (1, 4), (4, 1.5), (2, 2), (7, 1)]  # of each config, on each workload
subsets = st.sets(st.integers(1, len(SECONDS) - 1))


class Edited(Pretend):
    """Configs are wrong by their flags, by something that no hash sees, or in a way that only validation shows."""

    name = "edited"
    traits = Traits(
        Building(cached=False, instant=True), Hosting(in_process=True), Checking(validates=True), cutoff=Cutoff(None)
    )

    def __init__(self, bad_flags, unseen, sly):
        self.bad_flags, self.wrong, self.sly = bad_flags, bad_flags | unseen, sly

    def space(self):
        raise NotImplementedError

    def devices(self):
        return [Device("table")]

    def build_key(self, config, workload, device):
        return f"{config.key} {config['V'] in self.bad_flags}"

    def build(self, config, workload, device):
        return Artifact(self.build_key(config, workload, device))

    def open(self, device, case):
        return nullcontext(Column(self, case.workload.values["n"]))


class Column(Runner):
    def __init__(self, kernel, n):
        self.kernel, self.n = kernel, n

    def check(self, runnable, limit_s, adopt=False):
        return Failure(Status.WRONG, "") if runnable.config["V"] in self.kernel.wrong else Passed(1e-3)

    def check_extra(self, extra, runnable, baseline, limit_s):
        return Failure(Status.WRONG, "") if extra is Extra.MOVED and runnable.config["V"] in self.kernel.sly else None

    def time(self, order, limit_s):
        return [1e-3 * SECONDS[each.config["V"]][self.n] for each in order]


@settings(max_examples=40)
@given(
    sly=subsets,
    runs=st.lists(st.tuples(subsets, subsets, subsets, st.none() | st.integers(1, 4)), min_size=1, max_size=4),
)
def test_every_command_agrees_with_the_latest_tuning(sly, runs):
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "t.db")
        for removed, bad_flags, unseen, budget in runs:
            offered, kernel = (
                [each for each in range(len(SECONDS)) if each not in removed],
                Edited(bad_flags, unseen, sly),
            )
            job = tt.Job(kernel, tt.Space({"V": offered}, default={"V": 0}), workloads={"n": [0, 1]})

            tuned = tt.tune(job, db=db, budget=budget, strategy="exhaustive")

            with Store(db, read_only=True) as store:
                (checked,) = Session(store).check(job, Options())
            (record,) = chosen_records(db, None, None)
            analyzed = summarize(record)
            shipped = {
                each["config"]["V"] for each in json.loads(write_picks(shipments([record], 0.02)))["jobs"][0]["picks"]
            }
            assert (checked.status, checked.pick) == ("ok", tuned.best)
            assert (analyzed.best, analyzed.verdict, analyzed.trials) == (tuned.best, tuned.verdict, tuned.trials)
            assert shipped | {tuned.best["V"]} <= set(offered) - kernel.wrong - sly
