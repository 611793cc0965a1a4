"""What a tuning of a live call learns that is no part of its `Result`. The engine may open several runners for it."""

from collections import defaultdict
from dataclasses import dataclass, field

from truetune.capture.access import Access
from truetune.capture.blanks import Blanks
from truetune.core.config import Config
from truetune.core.trial import Failure


@dataclass
class Findings:
    access: Access = field(default_factory=Access)  # of all configs built so far
    built: list[Config] = field(default_factory=list)  # in the order of the space
    samples: dict[Config, list[float]] = field(default_factory=lambda: defaultdict(list))
    blanks: Blanks | None = None  # known once some output has been judged
    answers: dict[Config, float | Failure] = field(default_factory=dict)  # of the user's `do_bench`
    will_time: bool = False  # false while a stored pick is only checked again
