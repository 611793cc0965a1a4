"""Choosing and checking configs for the sizes that were not tuned."""
