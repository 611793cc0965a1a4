"""The driver's handles on build tasks and measuring actors."""

import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray import exceptions

from truetune.core.errors import InputError, placed
from truetune.core.traits import Traits
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.worker import WorkerGone
from truetune.workers.ray import node
from truetune.workers.ray.packing import Packer

T = TypeVar("T")

_POLL_S = 0.25
_POLLS_PER_NODE_CHECK = 20  # listing the nodes is a request to the head, so it is made less often
_STOP_S = 2.0
_RETRIES = 2


def on_nodes(ids: Collection[str]) -> dict[str, Any]:
    """Return Ray's options that keep a task or actor to these nodes."""
    return {"label_selector": {"ray.io/node-id": f"in({','.join(ids)})"}}


class _Remote:
    """Sends requests to Ray from threads, in order and at most `size` at a time."""

    def __init__(self, state: Any, traits: Traits, size: int, nodes: Collection[str]) -> None:
        self.size, self._traits, self._nodes = size, traits, nodes
        self._pack = Packer()
        self._state = self._pack(state)
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="truetune")
        self._closed = False

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        return self._threads.submit(self._run, node.RemoteCall(self._pack((function, arguments)), limit_s))

    def _run(self, request: node.RemoteCall) -> Any:
        raise NotImplementedError

    def _outcome(self, reference: Any, place: str) -> Any:
        """Return or raise what a node replies. Raises `WorkerGone` once all nodes that might reply are dead."""
        polls = 0
        while not self._closed:
            try:
                succeeded, value = ray.get(reference, timeout=_POLL_S)
            except exceptions.GetTimeoutError:
                polls += 1
                if polls % _POLLS_PER_NODE_CHECK == 0 and not self._has_a_node():
                    raise WorkerGone("its node left the cluster.") from None
                continue
            if succeeded:
                return value
            with placed(place):
                raise value
        raise CancelledError

    def _has_a_node(self) -> bool:
        return any(each["Alive"] and each["NodeID"] in self._nodes for each in ray.nodes())

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(cancel_futures=True)


class Builders(_Remote):
    """Runs each request as a task on any of some nodes. Ray repeats it elsewhere if its node is lost.

    `cpus` and `gpus` go by node: how many CPUs it offers, and which of its GPUs a builder may use.
    """

    def __init__(
        self, state: Any, traits: Traits, size: int | None, cpus: Mapping[str, int], gpus: Mapping[str, str]
    ) -> None:
        # Nodes that offer no CPU build only if no node offers one, and then take one request at a time each.
        nodes = [each for each in cpus if cpus[each]] or list(cpus)
        total = sum(cpus.values())
        super().__init__(state, traits, size or total or len(nodes), nodes)
        self._task = ray.remote(num_cpus=1 if total else 0, max_retries=_RETRIES, **on_nodes(nodes))(node.build)
        self._key, self._stored, self._gpus = uuid.uuid4().hex, ray.put(self._state), gpus

    def _run(self, request: node.RemoteCall) -> Any:
        reference = self._task.remote(self._key, self._stored, self._traits, self._gpus, request)
        try:
            return self._outcome(reference, "on a node that builds")
        except CancelledError:
            ray.cancel(reference, force=True)
            raise
        except exceptions.RayTaskError:
            raise
        except (WorkerGone, exceptions.RayError):
            if not self._has_a_node():
                raise InputError(
                    "every node that can build was lost. Finished trials are in the store: run again to resume."
                ) from None
            lost = Failure(Status.CRASHED, f"{_RETRIES + 1} builders in a row were lost while they ran it.")
            raise CandidateError(lost, fatal=True) from None


class Measurer(_Remote):
    """Runs requests in the actor that holds a device."""

    def __init__(self, state: Any, traits: Traits, actor: Any, node_id: str, label: str) -> None:
        super().__init__(state, traits, 1, [node_id])
        self._actor, self._label = actor, label
        self._started = False
        self._gone: WorkerGone | None = None

    def _run(self, request: node.RemoteCall) -> Any:
        if self._gone is None:
            state = None if self._started else self._state
            self._started = True
            try:
                return self._outcome(self._actor.run.remote(state, self._traits, request), f"on {self._label}")
            except WorkerGone as error:
                self._gone = error
            except exceptions.RayTaskError:
                raise
            except exceptions.RayError as error:
                self._gone = WorkerGone(f"its Ray process or node stopped answering ({type(error).__name__}).")
        raise self._gone

    def close(self) -> None:
        self._closed = True
        stopped = self._actor.stop.remote()
        super().close()
        with suppress(exceptions.RayError):
            ray.get(stopped, timeout=0 if self._gone else _STOP_S)
