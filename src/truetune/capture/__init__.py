"""A live launch as a case."""
