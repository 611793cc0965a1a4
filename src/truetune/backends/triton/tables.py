from truetune.capture.tables import followed

__all__ = ["followed"]
