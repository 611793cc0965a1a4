"""The job, its recipes, argument trees, and arrays of any framework."""
