"""The order of builds."""

import heapq
from itertools import product

from truetune.core.config import Config
from truetune.engine.session.build_order import BuildOrder


def test_long_builds_go_early_so_that_all_cores_end_together():
    configs = [Config(a=a, b=b, c=c) for a, b, c in product(range(4), [1, 2, 4], [1, 3, 9])]
    cores, backlog, running, waiting, ends = 8, BuildOrder(8), [], {}, []

    def start(config, now):
        heapq.heappush(running, (now + config["b"] * config["c"], configs.index(config)))

    for config in configs:
        entering = backlog.enter(config)
        try:
            waiting[entering.send(None)] = config, entering
        except StopIteration:
            start(config, 0)
    while running:
        now, index = heapq.heappop(running)
        ends.append(now)
        backlog.leave(configs[index], configs[index]["b"] * configs[index]["c"])
        for turn in [turn for turn in waiting if turn.done()]:
            start(waiting.pop(turn)[0], now)

    assert len(ends) == len(configs)
    assert max(ends) < 1.25 * sum(config["b"] * config["c"] for config in configs) / cores  # 1.5 in space order
