"""Spaces of configs: their values, rules, expressions and `%RANGE%` lines."""
