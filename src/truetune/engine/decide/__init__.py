"""Naming the pick: race the finalists, confirm the winner, validate it."""
