"""The program that a worker process runs."""

import os
import pickle
import resource
import socket
import traceback
from typing import Any

from truetune.core.errors import InputError, MachineError
from truetune.core.faults import faults_explained
from truetune.core.trial import CandidateError
from truetune.workers import wire
from truetune.workers.alarm import allow_alarms
from truetune.workers.blame import watch_file_size


def serve(descriptor: int) -> None:
    """Take a state, then answer requests with `(succeeded, value)` until the caller goes."""
    allow_alarms()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    channel.setblocking(True)
    state, ready = None, False
    while True:
        reply: tuple[bool, Any] = True, None
        try:
            message = wire.receive(channel)
            watch_file_size()
            with faults_explained("in a worker"):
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
            reply = False, MachineError(f"a worker could not go on: {type(error).__name__}: {error}")
        except Exception:
            reply = False, RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
        wire.send(channel, [pickle.dumps(reply)])
