"""Auditing the picks of tuners."""
