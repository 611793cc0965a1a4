"""`tt.Command`, as a user writes it."""

from collections.abc import Sequence

from truetune.backends.command.backend import CommandBackend
from truetune.backends.command.program import Program
from truetune.cases.job import Job
from truetune.core.arguments import Case
from truetune.core.backend import Backend
from truetune.core.errors import InputError
from truetune.space.space import Space


class Command(Program):
    """A program, run in the folder of the job's file and never through a shell.

    `{NAME}` stands for a parameter or a workload axis, `{build}` for the folder that holds one config's build,
    and `{scratch}` for an empty folder that lasts for one run.

    Args:
        run: the command to time, as a string or a list of arguments.
        build: a command that writes all that `run` needs into `{build}`.
        env: environment variables for both commands, such as `{"OMP_NUM_THREADS": "{threads}"}`.
        time: a regular expression whose group finds the time in what the program prints. Without it, the
            wall clock counts.
        unit: of the printed time.
        output: "stdout", or a file that the program writes. It must match the default config's.
        sources: files and folders that the commands read without naming them, so that an edit is noticed.
        name: what results call the job. By default, the program's name.
    """

    def space(self) -> Space:
        raise InputError("a command declares no parameters of its own. Give the job space=tt.Space(...).")

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        if job.reference or job.arguments:
            raise InputError("a command takes no arguments= or reference=. Use placeholders, and output= to compare.")
        if self.output is None and (job.compare or job.tolerance is not None):
            raise InputError('the job has a tolerance or compare, but its command has no output. Give output="stdout".')
        return CommandBackend(self, job)
