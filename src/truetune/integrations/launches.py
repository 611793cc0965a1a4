"""The candidates that another tuner chooses among, as steps that truetune can time."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.capture.call import LiveCall
from truetune.core.op import Step
from truetune.devices.torch.memory import TorchMemory, as_tensor


@dataclass(frozen=True)
class Launches:
    """Each launch has run once. `restore` puts back what a launch changes, and `label` names a candidate."""

    device: Any
    each: Mapping[Any, Step]
    restore: Step = lambda: None
    label: Callable[[Any], str] = str


def on_copies(call: LiveCall, device: Any, changed: Container[str]) -> tuple[Sequence[Any], Mapping[str, Any], Step]:
    """Return a call's arguments with copies in place of those that a launch changes, and a step that renews them."""
    memory = TorchMemory(device)
    regions = {span.name: span.live for span in call.spans}
    pairs = []  # each copy with its original
    for span in call.spans:
        if any(call.pointers[index][0] in changed for index in span.members):
            regions[span.name] = span.blank(memory)
            pairs.append((as_tensor(regions[span.name]), as_tensor(span.live)))

    def restore() -> None:
        for target, source in pairs:
            target.copy_(source)

    restore()
    return *call.on(regions), restore
