"""A name that has moved."""

from truetune.backends.triton.identity import request_fingerprint as request_fingerprint
