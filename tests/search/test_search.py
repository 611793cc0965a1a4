import math
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tables import Tabled

import truetune as tt
from truetune.core.config import Config
from truetune.core.traits import Building
from truetune.search import STRATEGIES, strategy_named
from truetune.search.strategy import SearchContext

SAMPLERS = ["random", "evolution", "model"]
MIXED = {"TILE": [8, 24, 16, 32], "SCALE": [-0.5, 0.0, 0.25], "FAST": [True, False], "MODE": ["a", "b", "c"], "K": [1]}
NAMES = [f"P{i}" for i in range(21)]
GIANT = dict.fromkeys(NAMES, range(10))
BOWL = tt.Space(dict.fromkeys("ABCDE", range(10, 20)))


def start(name, space, **context):
    return strategy_named(name)(SearchContext(space, **context))


def drive(strategy, score, trials=math.inf, in_flight=4):
    """Return the scores in the order asked. Each config is told only after later ones were asked for."""
    scores, running = {}, []
    while len(scores) < trials:
        running += strategy.ask(in_flight - len(running))
        if not running:
            break
        for config in running[:2]:
            assert config not in scores
            scores[config] = score(config)
            strategy.tell(config, scores[config])
        del running[:2]
    return scores


def rough(config):
    noise = zlib.crc32(config.key.encode()) % 100
    return None if noise < 30 else noise / 50


def bowl(config, centre=(13, 17, 11, 15, 18)):
    return 1 / (1 + sum((value - best) ** 2 for value, best in zip(config.values(), centre, strict=True)) / 50)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize(
    "space",
    [
        tt.Space({}),
        tt.Space({"A": [1], "B": ["x"]}),
        tt.Space(MIXED, ["MODE != 'a' or TILE > 8", lambda FAST, SCALE: FAST or SCALE >= 0]),
        tt.Space.of([{"A": a, "B": b} for a in range(9) for b in (None, 2, "x") if (a, b) != (3, 2)]),
        tt.Space({"A": range(50, 0, -7), "B": [0, 1, 2]}, "B == 0 or A % B == 0"),
        tt.Space({"A": [f"v{i}" for i in range(40)]}),
        tt.Space({"A": [2**70, 2**70 + 1, 2**70 + 2], "B": [1, 2, 3]}, "A * A % 2 == B % 2"),
    ],
)
def test_every_config_is_asked_for_exactly_once(name, space):
    assert sorted(drive(start(name, space), rough), key=space.position) == list(space)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("score", [None, 1.0, math.nan])
def test_a_search_goes_on_when_no_score_tells_configs_apart(name, score):
    assert len(drive(start(name, BOWL), lambda config: score, 24)) == 24


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_resumed_search_skips_what_it_was_told(name):
    space = tt.Space(MIXED)
    strategy, stored = start(name, space), list(space)[::2]
    for config in stored + stored:
        strategy.tell(config, rough(config))

    assert set(drive(strategy, rough)) == set(space) - set(stored)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_fixes_the_search(name):
    first, again, other = (list(drive(start(name, BOWL, seed=seed), bowl, 24)) for seed in (1, 1, 2))

    assert first == again != other


@pytest.mark.parametrize("name", ["model", "evolution"])
def test_a_refined_score_replaces_the_old_one(name):
    def next_asked(*passes):
        strategy = start(name, BOWL)
        for score in passes:
            for config in start("random", BOWL).ask(30):
                strategy.tell(config, score(config))
        return strategy.ask(4)

    assert next_asked(rough, bowl) == next_asked(bowl) != next_asked(rough)


@pytest.mark.parametrize(("name", "trials"), [("model", 60), ("auto", 60), ("evolution", 240)])
def test_a_guided_search_reaches_the_top_of_a_hill_in_100_000_configs(name, trials):
    assert max(drive(start(name, BOWL), bowl, trials).values()) > 0.97


def test_the_model_handles_floats_booleans_strings_and_huge_ranges():
    space = tt.Space({"N": range(1, 10**12), "X": np.linspace(-1, 1, 41), "S": list("abcdef"), "B": [False, True]})

    def score(config):
        losses = (config["N"] / 10**12 - 0.3) ** 2, (config["X"] - 0.4) ** 2, config["S"] != "d", config["B"]
        return 1 / (1 + sum(losses))

    assert max(drive(start("model", space), score, 80).values()) > 0.98


@pytest.mark.parametrize("name", ["model", "evolution"])
def test_related_trials_give_a_head_start_even_from_another_space(name):
    wider = tt.Space(dict.fromkeys("ABCDE", range(8, 24)))
    related = drive(start("model", wider), bowl, 60)
    hint = {Config(config | {"GONE": 1}): 7 * score for config, score in related.items()} | {Config(): 1.0}

    assert max(map(bowl, start(name, BOWL, hints=[hint]).ask(4))) > 0.9 > max(map(bowl, start(name, BOWL).ask(4)))


def test_misleading_related_trials_are_overruled():
    hint = drive(start("model", BOWL), lambda config: bowl(config, (19, 10, 19, 10, 10)), 40)

    assert max(drive(start("model", BOWL, hints=[hint]), bowl, 100).values()) > 0.97


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(
    "where",
    [
        [],
        ["P0 * P1 < 40", lambda P2, P3: P2 != P3],
        [f"P{i} + P{i + 1} == 9" for i in range(6)],
        "+".join(NAMES) + " >= 154",
        lambda **config: sum(config.values()) <= 35,
    ],
    ids=["free", "loose", "chained", "one sum", "one function"],
)
def test_a_giant_space_is_searched_however_tight_its_rules(name, where):
    space = tt.Space(GIANT, where)

    tried = drive(start(name, space), rough, 20)

    assert len(tried) == 20
    assert all(config in space for config in tried)


def test_random_draws_favour_no_part_of_a_tight_space():
    asked = start("random", tt.Space(GIANT, "+".join(NAMES) + " <= 35")).ask(500)

    means = np.mean([list(config.values()) for config in asked], axis=0)

    assert means == pytest.approx(np.full(21, 1.6), abs=0.45)  # by symmetry, and as most sums are near 35


def test_a_few_configs_among_billions_are_all_found():
    space = tt.Space(dict.fromkeys(NAMES, range(3)), [f"P{i} == P{i + 1}" for i in range(20)])

    assert len(drive(start("model", space), rough)) == 3


def test_configs_with_no_valid_neighbour_are_found_by_blind_draws():
    order = list(NAMES)

    def rare(**config):
        first = config.pop("P0")  # a rule may do as it likes with its dictionary
        return list(config) == order[1:] and hash((first, *(config[name] for name in order[1:]))) % 10_000 == 0

    asked = drive(start("random", tt.Space(GIANT, rare)), rough, 12)

    assert len(asked) >= 12
    assert all(rare(**config) for config in asked)


def test_a_function_that_fails_only_in_a_blind_draw_is_reported():
    space = tt.Space(GIANT, lambda **config: 0 / (hash(tuple(config.values())) % 300_000))

    with pytest.raises(tt.InputError, match="ZeroDivisionError"):
        start("random", space).ask(1)


def test_a_rule_that_fails_deep_in_a_giant_space_is_reported():
    space = tt.Space(GIANT, "(" + "+".join(NAMES) + ") // (P0 - 5) < 999")

    with pytest.raises(tt.InputError, match=r"P0=5.*ZeroDivisionError"):
        start("random", space).ask(200)


@pytest.mark.parametrize(
    ("size", "limits", "choice", "why"),
    [
        (500, {}, "exhaustive", "500 configs, few enough"),
        (501, {}, "model", "too many to try"),
        (240, {"trial_cost": lambda: 3600}, "exhaustive", "240 configs, few enough"),
        (2000, {"trial_cost": lambda: 0.1}, "exhaustive", "200 s at the measured 100 ms a trial, within 5 min"),
        (241, {"trial_cost": lambda: 2}, "model", "estimated 482 s at the measured 2 s a trial, beyond 5 min"),
        (900, {"budget": 900, "trial_cost": lambda: 60}, "exhaustive", "900 configs, within the budget"),
        (900, {"budget": 900}, "exhaustive", "within the budget of 900"),
        (90, {"budget": 89}, "model", "beyond the budget of 89"),
        (900, {"time_limit": 9, "capacity": lambda: 2000}, "exhaustive", "within the time limit of 9 s"),
        (90, {"time_limit": 9, "capacity": lambda: 50}, "model", "beyond the time limit of 9 s"),
    ],
)
def test_auto_tries_everything_only_if_it_can_afford_to(size, limits, choice, why):
    auto = start("auto", tt.Space({"A": range(size)}), **limits)

    assert auto.reason.startswith(choice)
    assert why in auto.reason


def test_auto_changes_course_as_costs_are_measured_and_repeats_nothing():
    space, capacity = tt.Space(MIXED), None
    auto = start("auto", space, time_limit=9, capacity=lambda: capacity)
    asked, courses = [], []
    for capacity in (None, 1000, 20, 1000):  # noqa: B007
        asked += auto.ask(10)
        courses.append(auto.status)
    asked += drive(auto, rough)

    assert courses == ["model", "exhaustive", "model", "exhaustive"]
    assert sorted(asked, key=space.position) == list(space)


def test_auto_gives_the_model_its_full_turn_when_trials_turn_out_dear():
    cost = 0.01
    auto = start("auto", tt.Space({"A": range(40), "B": range(40)}), trial_cost=lambda: cost)
    drive(auto, lambda config: 1.0, 130)
    cheap, cost = auto.status, 10

    guided = drive(auto, lambda config: 1.0)

    assert (cheap, auto.reason.split(":")[0]) == ("exhaustive", "model-guided search")
    assert 120 <= len(guided) < 130


@pytest.mark.parametrize(("size", "seconds", "choice"), [(600, 0.01, "exhaustive"), (300, 10, "model-guided")])
def test_a_tuning_chooses_its_search_by_what_its_trials_take(monkeypatch, size, seconds, choice):
    table = Tabled([[1.0]] * size)
    table.traits = replace(table.traits, building=Building(cached=False))
    clock = SimpleNamespace(monotonic=lambda: seconds * len({value for value, _ in table.ran}))
    monkeypatch.setattr("truetune.engine.explore.queue.time", clock)

    result = tt.tune(table.job(), seed=0, jobs=4)

    assert result.search.startswith(choice)
    assert (len(result.trials) == size) == (choice == "exhaustive")


def test_auto_stops_when_trials_no_longer_pay_and_a_rerun_asks_for_nothing():
    auto, rerun = start("auto", BOWL), start("auto", BOWL)

    scores = drive(auto, bowl, 1000)
    for config, score in scores.items():
        rerun.tell(config, score)

    assert (max(scores.values()), len(scores) < 300) == (1, True)
    assert "stopped" in auto.reason
    assert rerun.ask(4) == []


def test_evolution_counts_its_generations():
    evolution = start("evolution", BOWL)
    drive(evolution, bowl, 40)

    assert evolution.status == "generation 3"


def test_compiler_figures_steer_the_model_only_if_they_vary():
    def next_asked(usage):
        model = start("model", BOWL)
        for config in start("random", BOWL).ask(20):
            model.observe(config, usage(config))
            model.tell(config, bowl(config))
        return model.ask(16)

    blind = next_asked(lambda config: {})

    assert next_asked(lambda config: {"registers": 32}) == blind
    assert next_asked(lambda config: {"registers": config["A"] * config["B"], "spill_bytes": 0}) != blind


@pytest.mark.parametrize(
    "rule",
    [
        "A / 2 > B or A ^ B == 3",
        "(A > 0) + (B > 0) == 1",
        "not A % 3 and -B < 1",
        "B != 0 and A // B == -2",
        "min(A, B) in (0, 2) or 2**abs(A) > 8",
        "(A if B else 1) & 1",
        "0 < A - B < 3 or A == 4",
    ],
)
def test_sampling_reads_a_rule_as_the_space_does(rule):
    space = tt.Space({"A": range(-4, 5), "B": range(-2, 3)}, rule)

    assert set(start("random", space).ask(99)) == set(space)
