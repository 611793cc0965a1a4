"""What a program's processes are asked to do, and the journals that they answer with. Both are files in one folder."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "TRUETUNE_PROGRAM"  # names the folder
AsWritten = Callable[..., Any]  # takes what `JITFunction.run` takes, and launches as the program would have
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class ProgramTask:
    folder: str
    captures: bool = False  # if False, kernels are launched with their picks
    measures: bool = False  # time each pick against the program's own setting
    picks: list[dict[str, Any]] = field(default_factory=list)  # each has a name, source, device, call and config

    @staticmethod
    def of_this_process() -> "ProgramTask | None":
        """Return None if this process has no task, or if the command that gave it one has ended."""
        try:
            return ProgramTask(**json.loads(Path(os.environ[VARIABLE], "task.json").read_text()))
        except (KeyError, OSError):
            return None

    def publish(self) -> dict[str, str]:
        """Write the task to its folder, and return the environment variables that give it to a new Python process."""
        Path(self.folder, "task.json").write_text(json.dumps(asdict(self)))
        return {VARIABLE: self.folder, "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))}

    def answer(self, process: str, journal: dict[str, Any]) -> None:
        """Replace what one process has reported so far."""
        draft = Path(self.folder, f"{process}.draft")
        draft.write_text(json.dumps(journal))
        draft.replace(draft.with_suffix(".journal"))

    def answers(self) -> list[dict[str, Any]]:
        return [json.loads(each.read_text()) for each in sorted(Path(self.folder).glob("*.journal"))]
