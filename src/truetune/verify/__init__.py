"""Poison, guard zones and comparison, over any memory that can fill, copy and scan."""
