"""Any program, tuned through its command line and environment."""

from truetune.backends.command.kernel import Command

__all__ = ["Command"]
