"""The program that a worker process runs."""

import os
import pickle
import resource
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from truetune.core.errors import InputError, MachineError
from truetune.core.faults import faults_explained
from truetune.core.trial import CandidateError
from truetune.workers import wire
from truetune.workers.alarm import allow_alarms
from truetune.workers.blame import watch_file_size


class NewState(NamedTuple):
    """Gives a worker that was started ahead the state of its job, and the caller's present `sys.path`."""

    state: bytes
    paths: list[str]


def serve(descriptor: int) -> None:
    """Take a state, then answer requests with `(succeeded, value)` until the caller goes."""
    allow_alarms()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    channel.setblocking(True)
    states: list[Any] = []  # empty until the first message brings the state

    def answer(message: Any) -> Any:
        if isinstance(message, NewState):
            sys.path[:] = message.paths
            sys.path_importer_cache.clear()
            state = pickle.loads(message.state)
        elif not states:
            state = message
        else:
            function, arguments = message
            return function(states[0], *arguments)
        states[:] = [state]
        return state.warm() if hasattr(state, "warm") else None

    while True:
        _send(channel, _reply(channel, answer))


def _reply(channel: socket.socket, answer: Callable[[Any], Any]) -> tuple[bool, Any]:
    try:
        message = wire.receive(channel)
        watch_file_size()
        with faults_explained("in a worker"):
            return True, answer(message)
    except EOFError:
        os._exit(0)
    except (InputError, CandidateError) as error:
        return False, error
    except (OSError, MemoryError, ImportError) as error:
        return False, MachineError(f"a worker could not go on: {type(error).__name__}: {error}")
    except Exception:
        return False, RuntimeError(f"a worker failed:\n{traceback.format_exc()}")


def _send(channel: socket.socket, reply: tuple[bool, Any]) -> None:
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    wire.send(channel, [pickled, *(each.raw() for each in arrays)])
