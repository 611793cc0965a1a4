from truetune.backends.library import Library, load

__all__ = ["Library", "load"]
