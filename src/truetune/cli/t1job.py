"""A T1 file as a job."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.cases.job import Job, Kernel
from truetune.cli.errors import warn
from truetune.cli.flags import Flags
from truetune.core.errors import InputError
from truetune.formats import t1
from truetune.formats.files import member
from truetune.formats.t1_arguments import Arguments, find
from truetune.space.space import Space
from truetune.toolchain.sources import read_source


def job_from(path: Path) -> Job:
    document = t1.read_t1(path)
    spec = document[t1.KERNEL]
    language = member(spec, "Language", str, t1.KERNEL)
    if language.upper() not in ("CUDA", "OPENCL", "C", "C++", "FORTRAN"):
        raise InputError(f"its Language is {language}, and truetune builds only CUDA, OpenCL, C, C++ and Fortran.")
    space, warnings = t1.space_of(document)
    source = find(member(spec, "KernelFile", str, t1.KERNEL), path, "KernelFile")
    arguments = Arguments(spec, space, path)
    if spec.get("SimulationInput"):
        warnings.append("SimulationInput is not used: the kernel is run. To search a recording, use truetune replay.")
    for warning in warnings:
        warn(warning)
    expected = arguments.expected
    return Job(
        _kernel(spec, language.upper(), source, space, arguments),
        space,
        arguments=arguments.values,
        reference=(lambda: expected) if expected else None,
        tolerance=arguments.tolerances or None,
    )


def _kernel(spec: dict[str, Any], language: str, source: Path, space: Space, arguments: Arguments) -> Kernel:
    name = member(spec, "KernelName", str, t1.KERNEL)
    flags = [*map(str, member(spec, "CompilerOptions", list, t1.KERNEL, [])), "-Dkernel_tuner=1"]
    if language not in ("CUDA", "OPENCL"):
        from truetune.backends.c.kernel import CKernel

        return CKernel(source, name, flags=flags, language="fortran" if language == "FORTRAN" else None)
    grid, block = t1.launch_of(spec, space)
    text = read_source(source).decode(errors="replace")
    macros = {
        f"{prefix}_size_{axis}": (shape, index)
        for prefix, shape in (("grid", grid), ("block", block))
        for index, axis in enumerate("xyz")
    }
    used = {macro: each for macro, each in macros.items() if macro in text and macro not in space.parameters}
    settings: dict[str, Any] = {"grid": grid, "block": block, "flags": _with_sizes(flags, used)}
    if language == "OPENCL":
        from truetune.backends.opencl.kernel import OpenCLKernel

        settings |= {"shared_bytes": arguments.local_bytes or arguments.shared_bytes, **_opencl_device(spec)}
        return OpenCLKernel(source, name, **settings)
    from truetune.backends.cuda.kernel import CudaKernel

    return CudaKernel(source, name, shared_bytes=arguments.shared_bytes + sum(arguments.local_bytes), **settings)


def _opencl_device(spec: dict[str, Any]) -> dict[str, int | None]:
    """The device's `Name` is ignored, since files tend to name the GPU of whoever wrote them."""
    given = member(spec, "Device", dict, t1.KERNEL, {})
    return {each: member(given, f"{each.title()}Id", int, "Device", None) for each in ("platform", "device")}


def _with_sizes(flags: list[str], macros: dict[str, tuple[t1.Extents, int]]) -> list[str] | Callable[..., list[str]]:
    """Add the launch's sizes as macros, which sources written for Kernel Tuner count on."""

    def sized(**config: Any) -> list[str]:
        return [*flags, *(f"-D{macro}={shape(**config)[index]}" for macro, (shape, index) in macros.items())]

    return sized if macros else flags


def budgeted(flags: Flags, path: Path, job: Job) -> Flags:
    """Return the flags with the file's budget, unless they give one."""
    if flags.budget is not None or flags.time_limit is not None:
        return flags
    budget, time_limit = t1.budget_of(t1.read_t1(path), job.space)
    return replace(flags, budget=budget, time_limit=time_limit)
