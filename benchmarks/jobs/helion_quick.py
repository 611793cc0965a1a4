"""Helion's own quick search on the example's product. The argument is our pick, which is timed beside its own."""

import ast
import json
import sys
from pathlib import Path

import helion
from triton.testing import do_bench

sys.path.append(str(Path(__file__).parents[2] / "examples/functions"))
import with_helion as example

if __name__ == "__main__":  # Helion starts processes that import this file
    given, pick = example.arguments(2048, 0), ast.literal_eval(sys.argv[1])
    tuned = helion.kernel(example.product, autotune_effort="quick", static_shapes=True)
    tuned(*given.values())
    its = do_bench(lambda: tuned(*given.values()), return_mode="median")
    our = do_bench(lambda: example.matmul(**given, **pick | {"TILE": tuple(pick["TILE"])}), return_mode="median")
    print(json.dumps({"its_us": its * 1e3, "our_us": our * 1e3}))
