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
class _Seat:
    """The actor that measures on one device."""

    node: _Node
    actor: Any
    gpu: str | None = None  # Ray's name for the GPU that it holds


class RayCluster:
    """A Ray cluster as a source of workers. Ray must be connected. Each call of `devices` lists the nodes again."""

    def __init__(self) -> None:
        self.notices: list[Notice] = []
        self._fit: dict[_Node, list[Device]] = {}  # the nodes that can take part, with their devices other than GPUs
        self._seats: dict[Device, _Seat] = {}

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        self.close()
        self.notices = []
        packed = ray.put(Packer()(backend))
        self._fit = self._survey(packed, backend.fingerprint())
        self._seats = self._take_gpus(packed) if backend.traits.hosting.gpus else self._take_processors()
        if not self._seats:
            kind = "GPU" if backend.traits.hosting.gpus else "CPU"
            raise InputError(
                " ".join([f"the Ray cluster has no {kind} that can run this job.", *sentences(self.notices)])
            )
        if not (backend.traits.building.opens_gpu or any(each.cpus for each in self._fit)):
            raise InputError(
                " ".join(["the Ray cluster has no CPU that can build this job.", *sentences(self.notices)])
            )
        chosen = select(list(self._seats), "all" if wanted is None else wanted)
        for device in self._seats.keys() - set(chosen):
            ray.kill(self._seats.pop(device).actor)
        return chosen

    def _survey(self, packed: Any, fingerprint: str) -> dict[_Node, list[Device]]:
        task, code = ray.remote(num_cpus=0, max_retries=0)(node.survey), node.own_code()
        asked = {each: task.options(**on_nodes([each.id])).remote(packed, code, fingerprint) for each in _nodes()}
        found = _replies(asked, f"it did not answer in {_START_S:.0f} s")
        self.notices += [
            Notice(Kind.NODE_LEFT_OUT, node=each.name, reason=why)
            for each, why in found.items()
            if isinstance(why, str)
        ]
        return {each: devices for each, devices in found.items() if not isinstance(devices, str)}

    def _take_processors(self) -> dict[Device, _Seat]:
        return {
            replace(device, alias=each.name if len(devices) == 1 else f"{each.name}:{device.index}"): _seat(each, 0)
            for each, devices in self._fit.items()
            for device in devices
        }

    def _take_gpus(self, packed: Any) -> dict[Device, _Seat]:
        """Ask for every GPU, since Ray does not let an actor choose one, nor say beforehand which are free."""
        seats = [_seat(each, 1) for each in self._fit for _ in range(each.gpus)]
        asked = {seat: seat.actor.gpu.remote(packed) for seat in seats}
        taken = []
        for seat, reply in _replies(asked, f"Ray did not hand it over in {_START_S:.0f} s, so it is in use").items():
            if isinstance(reply, str):
                self.notices.append(Notice(Kind.GPU_LEFT_OUT, node=seat.node.name, reason=reply))
                ray.kill(seat.actor)
            else:
                number, device = reply
                order = seat.node.name, len(number), number
                taken.append((order, replace(device, alias=f"{seat.node.name}:{number}"), replace(seat, gpu=number)))
        return {device: seat for _, device, seat in sorted(taken, key=lambda each: each[0])}

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        """Return builders, which see no GPU but one that the job holds."""
        traits = backend.traits
        gpus = {seat.node.id: seat.gpu for each, seat in self._seats.items() if seat.gpu and each.model == device.model}
        if not traits.hosting.gpus:  # only on the same CPU, in case of `-march=native`
            nodes = [each for each, devices in self._fit.items() if device.model in {e.model for e in devices}]
        elif traits.building.opens_gpu:
            nodes = [each for each in self._fit if each.id in gpus]
        else:
            nodes = list(self._fit)
        return Builders(state, traits, count, {each.id: each.cpus for each in nodes}, gpus)

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        seat = self._seats[device]
        return Measurer(state, backend.traits, seat.actor, seat.node.id, device.label)

    def close(self) -> None:
        while self._seats:
            ray.kill(self._seats.popitem()[1].actor)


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


def _seat(where: _Node, gpus: int) -> _Seat:
    host = ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=_ACTOR_THREADS, **on_nodes([where.id]))(node.Host)
    return _Seat(where, host.remote())


def _replies(asked: Mapping[Any, Any], late: str) -> dict[Any, Any]:
    """Return the value of each Ray reference or, where it has none, the reason."""
    ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=_START_S) if asked else ([], [])
    return {key: _reply(reference) if reference in ready else late for key, reference in asked.items()}


def _reply(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return str(error).strip().splitlines()[-1].rstrip(".")
