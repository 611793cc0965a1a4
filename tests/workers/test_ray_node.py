"""What runs in Ray's processes, called here without a cluster."""

from types import SimpleNamespace

import pytest
from processes import is_running, wait_until

from truetune.core.traits import Traits
from truetune.workers.ray.packing import Packer

node = pytest.importorskip("truetune.workers.ray.node")


def test_a_builder_serves_one_request_after_another_and_ends_once_it_is_idle(monkeypatch):
    def builders_process():
        request = node.RemoteCall(Packer()((lambda _: __import__("os").getpid(), ())), None)
        return node.build("a job", Packer()(None), Traits(), {}, request)[1]

    monkeypatch.setattr(node.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "a node"))
    first = builders_process()
    monkeypatch.setattr(node, "_IDLE_S", 0)

    assert builders_process() == first
    wait_until(lambda: not is_running(first), 30)
    assert builders_process() != first
