"""What a program's processes are asked to do, and what they answer. Both go through one private folder."""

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
class Task:
    folder: str
    captures: bool = False  # or else it puts the picks in
    measures: bool = False
    picks: list[dict[str, Any]] = field(default_factory=list)  # each has a name, source, device, call and config

    @staticmethod
    def of_this_process() -> "Task | None":
        """Return None if there is none, or if the command that gave it has ended."""
        try:
            return Task(**json.loads(Path(os.environ[VARIABLE], "task.json").read_text()))
        except (KeyError, OSError):
            return None

    def publish(self) -> dict[str, str]:
        """Return the environment variables with which a new Python process takes the task on."""
        Path(self.folder, "task.json").write_text(json.dumps(asdict(self)))
        return {VARIABLE: self.folder, "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))}

    def answer(self, process: str, journal: dict[str, Any]) -> None:
        """Replace what one process has reported so far."""
        draft = Path(self.folder, f"{process}.draft")
        draft.write_text(json.dumps(journal))
        draft.replace(draft.with_suffix(".journal"))

    def answers(self) -> list[dict[str, Any]]:
        return [json.loads(each.read_text()) for each in sorted(Path(self.folder).glob("*.journal"))]
