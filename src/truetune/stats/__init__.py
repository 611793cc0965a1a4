"""Pure functions of numbers: ticks, races, scores and verdicts."""
