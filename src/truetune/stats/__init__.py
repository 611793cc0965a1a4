"""Pure functions of numbers: ticks, scores and verdicts."""
