"""`truetune compare`."""

from contextlib import suppress
from typing import Annotated

from typer import Argument, Exit, Option

from truetune.cli.errors import NO_PICK
from truetune.cli.flags import Devices, Explain, Flags, Ray
from truetune.core.errors import InputError


def compare(
    old: Annotated[str, Argument(help="file.py:function, a KernelBench problem, definition.json or task.yml.")],
    news: Annotated[list[str], Argument(metavar="NEW...", help="file.py:function, or a solution to that problem.")],
    arguments: Annotated[
        str | None, Option(metavar="FILE[:FUNCTION]", help="Where `arguments` is defined. [default: OLD's file]")
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="FILE:FUNCTION", help="Check both OLD and NEW against this function.")
    ] = None,
    backward: Annotated[bool, Option("--backward", help="Time the backward too, and check the gradients.")] = False,
    tolerance: Annotated[
        str | None, Option(metavar="RTOL[,ATOL]", help="The relative error that is allowed, and the absolute one.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="fp32|fp16|bf16", help="KernelBench's form: cast the models and inputs to this.")
    ] = None,
    is_eval: Annotated[bool, Option("--eval", help="KernelBench's form: run the models in evaluation mode.")] = False,
    overwrite_inputs: Annotated[
        bool, Option("--overwrite-inputs", help="KernelBench's form: the models may write to their inputs.")
    ] = False,
    value_range: Annotated[
        tuple[float, float] | None,
        Option("--range", metavar="LEAST GREATEST", help="The values that the float inputs can hold, such as 0 inf."),
    ] = None,
    workloads: Annotated[
        str | None, Option(metavar="FILE", help="For a definition. [default: workload.jsonl beside it]")
    ] = None,
    max_slowdown: Annotated[
        float | None, Option(metavar="SHARE", help="Fail if NEW is this much slower on any workload, such as 0.05.")
    ] = None,
    trial_timeout: Annotated[float | None, Option(metavar="SECONDS", help="For one call. [default: 30]")] = None,
    watch: Annotated[bool, Option("--watch", help="Judge again whenever a file that was read is saved.")] = False,
    jobs: Annotated[
        int | None, Option(metavar="N", help="Candidates at a time. [default: by cores and memory]")
    ] = None,
    devices: Devices = None,
    ray: Ray = None,
    explain: Explain = False,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each NEW, and nothing else.")] = False,
    output_format: Annotated[
        str | None, Option("--format", metavar="trace", help="For a definition: print the evaluations as traces.")
    ] = None,
) -> None:
    """Check that each NEW gives what OLD gives, and time both. Exits with 1 if one is wrong or too slow."""
    from truetune.integrations.compare.forms import imports_for
    from truetune.integrations.compare.task import CompareSetup
    from truetune.workers.warm import start_server

    setup = CompareSetup(
        old,
        arguments=arguments,
        reference=reference,
        backward=backward,
        tolerance=None if tolerance is None else _tolerance(tolerance),
        value_range=value_range,
        precision=precision,
        is_eval=is_eval,
        overwrite_inputs=overwrite_inputs,
        workloads=workloads,
        wants_traces=_wants_traces(output_format, as_json),
    )
    start_server(imports_for(setup, news))

    from truetune.cli.runner import options_from
    from truetune.cli.verdicts import Printer, judge_and_print

    options = options_from(
        Flags(trial_timeout=trial_timeout, devices=devices, max_slowdown=max_slowdown, jobs=jobs, explain=explain)
    )
    printer = Printer(as_json, setup.wants_traces, max_slowdown)
    if watch:
        from truetune.cli.watch import watch_files
        from truetune.integrations.compare.judge import Question

        watch_files(Question(setup, options, ray), news, printer)
    elif not judge_and_print(setup, news, options, ray, printer):
        raise Exit(NO_PICK)


def _wants_traces(output_format: str | None, as_json: bool) -> bool:
    if output_format not in (None, "trace"):
        raise InputError(f"--format takes trace, not {output_format!r}.")
    if output_format and as_json:
        raise InputError("give --json or --format trace, not both.")
    return bool(output_format)


def _tolerance(text: str) -> float | tuple[float, float]:
    with suppress(ValueError):
        if "," not in text:
            return float(text)
        rtol, atol = map(float, text.split(","))
        return rtol, atol
    raise InputError(f"--tolerance takes RTOL or RTOL,ATOL, such as 1e-3 or 1e-2,1e-4, not {text!r}.")
