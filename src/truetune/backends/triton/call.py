from truetune.capture.call import LiveCall as Call

__all__ = ["Call"]
