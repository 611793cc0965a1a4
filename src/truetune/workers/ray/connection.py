"""Reaching a Ray cluster, or starting one on this machine."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

from truetune.core.errors import InputError
from truetune.core.patching import replaced
from truetune.core.worker import Cluster
from truetune.workers.local import usable_cores
from truetune.workers.ray.environment import variables

_ANSWER_S = 4.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"  # the type of a server's first frame, in its fourth byte
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
# Despite its name, the second variable keeps Ray on loopback on any system, so Ray does not look for a public address.
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_NODE_START_S = 120.0
_NICENESS = "RAY_worker_niceness"  # at Ray's own 15, any other process would come before a kernel that is being timed


@contextmanager
def ray_cluster(address: str) -> Iterator[Cluster]:
    """Give the cluster at `HOST:PORT`, a new one for "local", or for "auto" the one that the program runs in."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install truetune with its extra: truetune[ray].")
    with _connection(address):
        from truetune.workers.ray.cluster import RayCluster

        with closing(RayCluster()) as cluster:
            yield cluster


@contextmanager
def _connection(address: str) -> Iterator[None]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if address != "auto":
            raise InputError(f'this program is already connected to Ray. Pass ray="auto", not {address!r}.')
        yield
        return
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS", "")
        if not address:
            raise InputError('the Ray address "auto" needs RAY_ADDRESS to be set. Give HOST:PORT, or local.')
    if address != "local":
        _require_a_server(address)
    import ray

    try:
        if address == "local":
            _start()
        else:
            _join(address)
        yield
    finally:
        ray.shutdown()


@contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """Make the Ray nodes started in this block listen on loopback, contact nothing else, and keep our priority.

    Ray has no setting for its API server, which asks cloud metadata services where it runs even with the dashboard
    and usage statistics off. Nothing here needs that server.
    """
    with (
        variables(_LOCAL_ONLY | {_NICENESS: os.environ.get(_NICENESS, "0")}),
        _replaced_in_ray("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        _replaced_in_ray("ray._private.node:Node", "start_api_server", _nothing),
        _waiting_for_the_node(),
    ):
        yield


def _waiting_for_the_node() -> AbstractContextManager[None]:
    """Make Ray wait longer for a new node. Its own 30 s have no setting, and are too few on a busy machine."""
    services = resolve_name("ray._private.services")
    get_node = getattr(services, "get_node", None)

    def patiently(*arguments: Any, **keywords: Any) -> Any:
        assert get_node
        closes = time.monotonic() + _NODE_START_S
        while time.monotonic() < closes:
            with suppress(RuntimeError):  # it is not there yet
                return get_node(*arguments, **keywords)
            time.sleep(0.1)
        return get_node(*arguments, **keywords)

    return replaced(services, "get_node", patiently) if get_node else nullcontext()


def _replaced_in_ray(place: str, name: str, value: object) -> AbstractContextManager[None]:
    """Replace a private name of Ray's. If it has moved, refuse, since Ray would then reach beyond this machine."""
    try:
        owner = resolve_name(place)
        getattr(owner, name)
    except (ImportError, AttributeError):
        raise InputError(
            f"this version of Ray has no {name} in {place}, so it cannot be kept to this machine. "
            "Start a cluster with `ray start --head`, and give its address."
        ) from None
    return replaced(owner, name, value)


def _nothing(*arguments: object, **keywords: object) -> None:
    pass


def _start() -> None:
    with kept_to_this_machine():
        _init("Ray could not be started", address="local", num_cpus=usable_cores(), include_dashboard=False)


def _join(address: str) -> None:
    advice = f"This machine must be one of its nodes: ray start --address={address} --num-cpus=0 --num-gpus=0"
    _init(f"the Ray cluster at {address} could not be joined", advice, address=address)


def _init(failure: str, advice: str = "", **settings: Any) -> None:
    import ray

    try:
        # Whatever Ray's settings, this listener would print to standard output at any time.
        with replaced(resolve_name("ray._private.worker"), "listen_error_messages", _nothing):
            ray.init(**settings, **_QUIET)
    except Exception as error:
        said = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{failure}: {said}. {advice if isinstance(error, ConnectionError) else ''}".strip()) from None


def _require_a_server(address: str) -> None:
    """Refuse an address where no gRPC server answers. Ray itself would keep trying for minutes."""
    advice = "Give the address that `ray start --head` printed, or local to start a cluster on this machine."
    try:
        with socket.create_connection(_split(address), _ANSWER_S) as channel:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            channel.sendall(_HTTP2_GREETING)
            reply = channel.recv(9)
    except (OSError, UnicodeError) as error:
        cause = f"no answer in {_ANSWER_S:.0f} s" if isinstance(error, TimeoutError) else getattr(error, "strerror", "")
        raise InputError(f"no Ray cluster answers at {address} ({cause or error}). {advice}") from None
    if reply[3:4] != _HTTP2_SETTINGS:
        raise InputError(f"what answers at {address} is not the head of a Ray cluster. {advice}")


def _split(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"a Ray address must be HOST:PORT, such as head:6379, or local. It is {address!r}.")
