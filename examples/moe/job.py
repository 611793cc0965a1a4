"""A config for each of 18 batch sizes of a mixture-of-experts layer, from one search. It needs no server."""

from experts import moe
from layer import SPACE, TOKENS, Layer, reference

import truetune as tt

layer = Layer()
job = tt.Job(
    tt.Function(moe),
    SPACE,
    workloads={"M": TOKENS},
    each=True,
    arguments=layer.arguments,
    reference=reference,
    needs=layer.needs,
)
