"""What one tuning of a live call learns. It outlasts the runners, which the engine may close and open again."""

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
    evidence: Blanks = field(default_factory=Blanks)
    has_compared: bool = False  # some output was judged
    answers: dict[Config, float | Failure] = field(default_factory=dict)  # of the user's `do_bench`
    will_time: bool = False  # false while a stored pick is only checked again
