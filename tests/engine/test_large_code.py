"""Large binaries travel to a worker once."""

import pickle
from random import Random

from truetune.core.backend import Artifact, Runnable
from truetune.core.config import Config
from truetune.engine.session import large_code

SIZE = 2**18


def runnable(number, size=SIZE):
    return Runnable(Config(n=number), Artifact("equal digests", bytes([number]) * size), launch=[number])


def test_a_binary_is_sent_once_and_again_to_a_new_process():
    sender, big = large_code.Sender(), runnable(1)

    sizes = [len(pickle.dumps(sender.parcel([big, [[big] * 100]]))) for _ in range(2)]
    sender.clear()
    sizes.append(len(pickle.dumps(sender.parcel([big]))))

    assert [size // SIZE for size in sizes] == [1, 0, 1]


def test_every_request_arrives_whole_while_the_worker_holds_a_bounded_amount(monkeypatch):
    monkeypatch.setattr(large_code, "_KEPT", 3 * SIZE)
    sender, held, random = large_code.Sender(), {}, Random(0)
    known = [runnable(0, size=8), *map(runnable, range(1, 7))]

    for _ in range(60):
        arguments = [random.choice(known), [random.choices(known, k=5)], 0.5, ["name"], runnable(9)]
        assert pickle.loads(pickle.dumps(sender.parcel(arguments))).opened(held) == arguments
        assert len(held) <= 3
