"""The program that a worker process runs."""

import errno
import os
import pickle
import resource
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from truetune.core.errors import InputError
from truetune.core.imports import import_ahead
from truetune.core.trial import CandidateError
from truetune.workers import wire
from truetune.workers.alarm import allow_alarms


def serve(descriptor: int, niceness: int, imports: Sequence[str]) -> None:
    """Take a state, then answer requests with `(succeeded, value)` until the parent goes."""
    os.nice(niceness)
    allow_alarms()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    import_ahead(imports)
    if changes := wire.receive(channel):
        variables, sys.path[:], folder = changes
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(folder)
    state, ready = None, False
    while True:
        reply: tuple[bool, Any] = True, None
        try:
            message = wire.receive(channel)
            if ready:
                reply = True, message[0](state, *message[1])
            else:
                state, ready = message, True
                getattr(state, "warm", lambda: None)()
        except EOFError:
            os._exit(0)
        except (InputError, CandidateError) as error:
            reply = False, error
        except (OSError, MemoryError, ImportError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            advice = f". Free some space in {os.path.dirname(os.environ['TMPDIR'])}, or set TMPDIR." if full else ""
            reply = False, InputError(f"a worker could not go on: {type(error).__name__}: {error}{advice}")
        except Exception:
            reply = False, RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
        wire.send(channel, [pickle.dumps(reply)])
