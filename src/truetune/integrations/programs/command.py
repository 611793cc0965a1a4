"""Running a user's command under a task, as a shell would run it."""

import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from truetune.core.errors import InputError
from truetune.integrations.programs.task import ProgramTask

_SIGINT_DELAY_S = 1.0


def run_under(task: ProgramTask, command: Sequence[str]) -> int:
    """Return the command's exit status. A signal that would end this process is passed to the command instead."""
    try:
        process = subprocess.Popen(command, env=os.environ | task.publish(), close_fds=False)
    except OSError as error:
        advice = f" Run it as: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]} cannot be run: {error.strerror}.{advice}") from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT:
            process.send_signal(number)
        elif not _is_in_the_foreground():
            # The command may have got this signal too, with its group. A second one would cut its clean-up short.
            timer = threading.Timer(_SIGINT_DELAY_S, process.send_signal, [number])
            timer.daemon = True
            timer.start()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        status = process.wait()
    return status if status >= 0 else 128 - status


def _is_in_the_foreground() -> bool:
    """Return whether Ctrl-C reaches this process, and so the command too."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
