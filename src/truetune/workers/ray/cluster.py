"""Which of a cluster's nodes and devices a job uses."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from truetune.core.backend import Backend, Device
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice, sentences
from truetune.core.worker import Choice, Worker, select
from truetune.workers.ray import node
from truetune.workers.ray.packing import Packer
from truetune.workers.ray.workers import Builders, Measurer, on_nodes

_START_S = 60.0  # how long a node may take to answer, or Ray to hand over a GPU
_ACTOR_THREADS = 8  # so that `stop` gets through while a request runs


@dataclass(frozen=True)
class _Node:
    id: str
    name: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class _DeviceActor:
    """The actor that measures on one device."""

    node: _Node
    handle: Any
    gpu: str | None = None  # Ray's name for the GPU that it holds


class RayCluster:
    """A Ray cluster as a source of workers. Ray must be connected. Each call of `devices` lists the nodes again."""

    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self._usable: dict[_Node, list[Device]] = {}  # the nodes that can take part, with their devices but for GPUs
        self._actors: dict[Device, _DeviceActor] = {}

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        self.close()
        self.notices = []
        packed = ray.put(Packer()(backend))
        self._usable = self._survey(packed, backend.fingerprint())
        self._actors = self._take_gpus(packed) if backend.traits.hosting.gpus else self._take_cpus()
        if not self._actors:
            kind = "GPU" if backend.traits.hosting.gpus else "CPU"
            raise self._refusal(f"the Ray cluster has no {kind} that can run this job.")
        if not (backend.traits.building.opens_gpu or any(each.cpus for each in self._usable)):
            raise self._refusal("the Ray cluster has no CPU that can build this job.")
        chosen = select(list(self._actors), "all" if wanted is None else wanted)
        for device in self._actors.keys() - set(chosen):
            ray.kill(self._actors.pop(device).handle)
        return chosen

    def _refusal(self, sentence: str) -> InputError:
        return InputError(" ".join([sentence, *sentences(self.notices)]))

    def _survey(self, packed: Any, fingerprint: str) -> dict[_Node, list[Device]]:
        """Return the nodes that can run the job, with their devices but for GPUs. Each other node gets a notice."""
        task, code = ray.remote(num_cpus=0, max_retries=0)(node.survey), node.own_code()
        asked = {each: task.options(**on_nodes([each.id])).remote(packed, code, fingerprint) for each in _nodes()}
        usable = {}
        for each, reply in _replies(asked, f"it did not answer in {_START_S:.0f} s").items():
            if isinstance(reply, str):
                self.notices.append(Notice(Kind.NODE_LEFT_OUT, node=each.name, reason=reply))
            else:
                usable[each] = reply
        return usable

    def _take_cpus(self) -> dict[Device, _DeviceActor]:
        actors = {}
        for each, devices in self._usable.items():
            for device in devices:
                alias = each.name if len(devices) == 1 else f"{each.name}:{device.index}"
                actors[replace(device, alias=alias)] = _start_actor(each, gpus=0)
        return actors

    def _take_gpus(self, packed: Any) -> dict[Device, _DeviceActor]:
        """Ask for every GPU, since Ray does not let an actor choose one, nor say beforehand which are free."""
        actors = [_start_actor(each, gpus=1) for each in self._usable for _ in range(each.gpus)]
        asked = {actor: actor.handle.gpu.remote(packed) for actor in actors}
        taken = []
        for actor, reply in _replies(asked, f"Ray did not hand it over in {_START_S:.0f} s, so it is in use").items():
            name = actor.node.name
            if isinstance(reply, str):
                self.notices.append(Notice(Kind.GPU_LEFT_OUT, node=name, reason=reply))
                ray.kill(actor.handle)
            else:
                number, device = reply
                order = name, len(number), number  # so that "10" comes after "9"
                taken.append((order, replace(device, alias=f"{name}:{number}"), replace(actor, gpu=number)))
        return {device: actor for _, device, actor in sorted(taken, key=lambda each: each[0])}

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        """Return builders, which see no GPU but one that the job holds."""
        traits = backend.traits
        alike = [actor for each, actor in self._actors.items() if each.model == device.model]
        gpus = {actor.node.id: actor.gpu for actor in alike if actor.gpu}
        if not traits.hosting.gpus:  # only on the same CPU, in case of `-march=native`
            nodes = [each for each, devices in self._usable.items() if device.model in {e.model for e in devices}]
        elif traits.building.opens_gpu:
            nodes = [each for each in self._usable if each.id in gpus]
        else:
            nodes = list(self._usable)
        return Builders(state, traits, count, {each.id: each.cpus for each in nodes}, gpus)

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        actor = self._actors[device]
        return Measurer(state, backend.traits, actor.handle, actor.node.id, device.label)

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1].handle)


def _nodes() -> list[_Node]:
    """Return the live nodes that offer a CPU or a GPU, by name."""
    alive = [each for each in ray.nodes() if each["Alive"]]
    names = Counter(each["NodeName"] for each in alive)
    nodes = [
        _Node(
            each["NodeID"],
            each["NodeName"] + (f"-{each['NodeID'][:6]}" if names[each["NodeName"]] > 1 else ""),
            int(each["Resources"].get("CPU", 0)),
            int(each["Resources"].get("GPU", 0)),
        )
        for each in alive
    ]
    return sorted((each for each in nodes if each.cpus or each.gpus), key=lambda each: each.name)


def _start_actor(where: _Node, gpus: int) -> _DeviceActor:
    host = ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=_ACTOR_THREADS, **on_nodes([where.id]))(node.Host)
    return _DeviceActor(where, host.remote())


def _replies(asked: Mapping[Any, Any], late: str) -> dict[Any, Any]:
    """Return the value of each Ray reference. For one that failed or was `late`, return a text that says so."""
    ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=_START_S) if asked else ([], [])
    return {key: _reply(reference) if reference in ready else late for key, reference in asked.items()}


def _reply(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return str(error).strip().splitlines()[-1].rstrip(".")
