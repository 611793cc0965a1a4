from truetune.engine.decide.validate_once import with_validation

__all__ = ["with_validation"]
