"""The tools `compare` and `tune`, over standard input and output.

All of the user's code runs in other processes, so nothing that it prints or does can reach the stream.
"""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any, Literal

import anyio
from anyio import from_thread, to_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from truetune import __version__
from truetune.core.errors import InputError
from truetune.core.faults import faults_explained
from truetune.engine.session.options import Options
from truetune.integrations.compare.judge import Judge, Question
from truetune.integrations.compare.task import CompareSetup
from truetune.integrations.mcp.answers import of_comparison
from truetune.integrations.mcp.tuning import tune_file
from truetune.workers.tuner import Waiting

_PROGRESS_S = 1.0
_INSTRUCTIONS = (
    "truetune judges GPU and CPU kernels on this machine. After each edit of a kernel, call compare: it checks the "
    "outputs on many inputs, and times both versions side by side. Call tune to choose a kernel's parameters. "
    "Files are read afresh at each call. Give absolute paths."
)

_Timeout = Annotated[float | None, Field(description="The most seconds that one call may take. By default, 30.")]
_Explain = Annotated[bool, Field(description="Also say where the time goes, and how much is left to gain.")]
_Device = Annotated[int | None, Field(description="The GPU to use. By default, the first.")]


class _Tools:
    """One call runs at a time, since two would disturb each other's timing."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self._turn = judge, anyio.Lock()

    async def compare(
        self,
        context: Context,
        old: Annotated[
            str,
            Field(
                description="file.py:function, whose file also defines arguments(seed), which returns the inputs by "
                "name. Or a KernelBench problem, a SOL-ExecBench or FlashInfer definition, or a GPU MODE task.yml."
            ),
        ],
        new: Annotated[str, Field(description="The rewrite: file.py:function, or a solution to that problem.")],
        arguments: Annotated[str | None, Field(description="FILE[:FUNCTION] that gives the inputs instead.")] = None,
        reference: Annotated[str | None, Field(description="FILE:FUNCTION to check both sides against.")] = None,
        workloads: Annotated[str | None, Field(description="For a definition: its file of workloads.")] = None,
        backward: Annotated[bool, Field(description="Time the backward too.")] = False,
        precision: Annotated[Literal["fp32", "fp16", "bf16"] | None, Field(description="For KernelBench.")] = None,
        trial_timeout: _Timeout = None,
        device: _Device = None,
        explain: _Explain = True,
    ) -> dict[str, Any]:
        """Check that a rewrite gives what the old function gives, and whether it is faster.

        The verdict is faster, slower, indistinguishable, wrong or unverified, and `why` gives the evidence.
        """

        def work(waiting: Waiting) -> dict[str, Any]:
            setup = CompareSetup(old, arguments, reference, backward, precision=precision, workloads=workloads)
            options = Options(
                trial_timeout=trial_timeout, devices=None if device is None else [device], explain=explain
            )
            judged = self._judge.judge(Question(setup, options), new, waiting).judged
            self._judge.get_ready()
            if judged.error:
                raise InputError(judged.error)
            return of_comparison(judged)

        return await self._run(context, "comparing", work)

    async def tune(
        self,
        context: Context,
        job: Annotated[str, Field(description="A Python file that defines `job`, a truetune.Job, or a list `jobs`.")],
        budget: Annotated[int | None, Field(description="The most configs to try.")] = None,
        time_limit: Annotated[float | None, Field(description="The most seconds for each job.")] = None,
        db: Annotated[str, Field(description="The store, from which a later call resumes.")] = "truetune.db",
        trial_timeout: _Timeout = None,
        device: _Device = None,
        explain: _Explain = True,
    ) -> dict[str, Any]:
        """Find the fastest correct setting of a kernel's parameters, and say whether it beats the default."""

        def work(waiting: Waiting) -> dict[str, Any]:
            devices = None if device is None else [device]
            options = Options(
                budget=budget, time_limit=time_limit, trial_timeout=trial_timeout, devices=devices, explain=explain
            )
            self._judge.close()  # its workers hold memory on the device
            return {"results": tune_file(job, db, options, waiting)}

        return await self._run(context, "tuning", work)

    async def _run(self, context: Context, doing: str, work: Callable[[Waiting], dict[str, Any]]) -> dict[str, Any]:
        """Do work in a thread. Progress is given in seconds so far, since the protocol demands a number that grows."""
        started = told = time.monotonic()

        def waiting(news: str) -> None:
            nonlocal told
            from_thread.check_cancelled()
            if (now := time.monotonic()) >= told + _PROGRESS_S:
                told = now
                from_thread.run(context.report_progress, round(now - started, 1), None, news or doing)

        async with self._turn:
            try:
                with faults_explained():
                    return await to_thread.run_sync(work, waiting)
            except (InputError, OSError) as error:
                raise ToolError(str(error)) from None


def serve() -> None:
    server = MCPServer("truetune", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")
    with closing(Judge()) as judge:
        tools = _Tools(judge)
        server.add_tool(tools.compare)
        server.add_tool(tools.tune)
        try:
            server.run("stdio")
        except* BrokenPipeError as broken:  # the client has gone, which the command handles as any closed output
            raise BrokenPipeError from broken
