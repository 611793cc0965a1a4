"""The settings that keep Ray to this machine. No cluster is started here."""

import os

import pytest

import truetune as tt
from truetune.workers.ray.connection import kept_to_this_machine

node = pytest.importorskip("ray._private.node")


def state():
    return node.Node.start_api_server, node.ray_constants.ENABLE_RAY_CLUSTER, dict(os.environ)


def test_the_settings_hold_in_the_block_and_are_undone_after_it():
    before = state()

    with kept_to_this_machine():
        start, reaches_out, variables = state()
        os.environ["SET_BY_RAY"] = "1"

    assert start is not before[0]
    assert (reaches_out, variables["RAY_USAGE_STATS_ENABLED"]) == (False, "0")
    assert state() == before


def test_a_ray_whose_names_have_moved_is_refused(monkeypatch):
    monkeypatch.delattr(node.Node, "start_api_server")

    with pytest.raises(tt.InputError, match="has no start_api_server"), kept_to_this_machine():
        pass
