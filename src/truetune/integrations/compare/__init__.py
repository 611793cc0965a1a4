"""Proving that a rewrite of a function is right, and whether it is faster."""
