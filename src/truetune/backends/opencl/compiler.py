"""Building a variant with the device's driver, and loading it again in the measuring worker."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from typing import Any

from truetune.backends.opencl.signature import OpenCLUnit, bound
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Device
from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.toolchain.nvcc import report_on
from truetune.toolchain.sources import Sources
from truetune.workers.process import ProcessWorker

_NVIDIA_FIGURES = {"registers": r"Used (\d+) reg", "spill_bytes": r"(\d+) bytes spill stores"}
_SMALL_GRID = 65536  # work-items along an axis, below which PoCL compiles another version of a kernel
_REHEARSAL_S = 0.5


class OpenCLCompiler:
    """Builds artifacts that hold the driver's binary. pyopencl is imported only by the methods that need it."""

    def __init__(self, unit: OpenCLUnit, device: Device) -> None:
        self._unit, self._device = unit, device

    def build(self, config: Config, case: Case, launch: Any) -> Artifact | Failure:
        from truetune.devices.opencl.context import context_for
        from truetune.devices.opencl.driver import cl, name_of

        unit, context = self._unit, context_for(self._device)
        entry, file = unit.entry(config, case.workload), unit.sources.main.name
        try:
            program = self._compile(config, case.workload)
        except cl.Error as error:
            log = str(error).partition(">:\n")[2].rpartition("(options:")[0].strip()
            log = re.sub(r" <Spelling=[^>]*>", "", log)  # a place in the driver's own copy
            log = _with_source_lines(log, file, len(self._opening(unit.sources, config)))
            if error.code == cl.status_code.INVALID_BUILD_OPTIONS and config == unit.sample:
                raise InputError(f"the OpenCL driver refuses the flags for {file}. {log[:300]}".strip()) from None
            return unit.failure(log or f"the driver answers {name_of(error)}.", ".")
        names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
        if entry not in names:
            missing = f"{file} has no kernel named {entry}. {suggest(entry, filter(None, names))}"
            if config == unit.sample:
                raise InputError(missing)
            return Failure(Status.BUILD_FAILED, missing)
        kernel, info = cl.Kernel(program, entry), cl.kernel_work_group_info
        usage = {"shared_bytes": kernel.get_work_group_info(info.LOCAL_MEM_SIZE, context.handle)}
        report = report_on(entry, context.log(program))
        usage |= {name: int(found[1]) for name, each in _NVIDIA_FIGURES.items() if (found := re.search(each, report))}
        details = {
            "entry": entry,
            "parameters": [_declaration(kernel, index) for index in range(kernel.num_args)],
            "most_items": kernel.get_work_group_info(info.WORK_GROUP_SIZE, context.handle),
        }
        code = self._code(program, config, case.workload)
        return Artifact(digest(code, entry), code, usage, details)

    def load(self, artifact: Artifact, config: Config, workload: Workload) -> Any:
        """Return the program of an artifact."""
        from truetune.devices.opencl.context import context_for

        return context_for(self._device).load(artifact.code, self._options(config, workload))

    def _code(self, program: Any, config: Config, workload: Workload) -> bytes:
        from truetune.devices.opencl.context import context_for
        from truetune.devices.opencl.driver import cl

        (binary,) = program.get_info(cl.program_info.BINARIES)
        # NVIDIA's binary is PTX. Loading it here leaves the machine code in the driver's cache, for the worker to find.
        context_for(self._device).load(binary, self._options(config, workload))
        return bytes(binary)

    def _compile(self, config: Config, workload: Workload) -> Any:
        """Compile in the snapshot's root. Drivers search the working folder, and cache a build under its paths."""
        from truetune.devices.opencl.context import context_for

        sources = self._unit.sources_for(config, workload)
        with chdir(sources.unpack()):
            return context_for(self._device).compile(self._text(sources, config), self._options(config, workload))

    def _text(self, sources: Sources, config: Config) -> bytes:
        opening = "".join(self._opening(sources, config)).encode(errors="surrogateescape")
        return opening + _with_unrolling(sources.files[sources.main], self._unit.macros(config))

    def _opening(self, sources: Sources, config: Config) -> list[str]:
        """Return the lines that go before the source. The hash is for drivers whose cache misses a header's edit."""
        macros = self._unit.macros(config)
        lines = [f"#define {name} {' '.join(value.splitlines())}\n" for name, value in macros.items()]
        name = re.sub(r'["\\\n]', "_", sources.main.name)
        return [f"// {sources.fingerprint()}\n", *lines, f'#line 1 "{name}"\n']

    def _options(self, config: Config, workload: Workload) -> list[str]:
        sources = self._unit.sources_for(config, workload)
        flags = [("-I", f".{sources.main.parent}")]
        flags += [(flag.text, f".{flag.path}" if flag.path else "") for flag in self._unit.flags(config, workload)]
        options = [
            text + (f'"{path}"' if " " in path else path)
            for text, path in flags
            if text != "-I" or len(sources.files) > 1
        ]
        options.append("-cl-kernel-arg-info")
        if dict(self._device.limits)["is_nvidia"]:
            options.append("-cl-nv-verbose")  # for the registers and spills in the log
        return options


class _PoclCompiler(OpenCLCompiler):
    """For PoCL on a CPU, which makes the machine code at a kernel's first launch, for that shape of work-group.

    That takes far longer than the build, and asking for a binary would do it all once more for any shape. So an
    artifact holds no binary. The builder launches a work-group on zeros, which fills PoCL's cache for the worker.
    """

    _helper: ProcessWorker | None = None  # a process of its own, since that launch may crash or hang

    def build(self, config: Config, case: Case, launch: Any) -> Artifact | Failure:
        self._helper = self._helper or ProcessWorker(_PoclCompiler(self._unit, self._device))
        built = self._helper.submit(OpenCLCompiler.build, config, case, launch).result()
        if isinstance(built, Artifact):
            with suppress(CandidateError, InputError):  # the check meets the same error, and reports it
                self._helper.submit(_PoclCompiler.rehearse, built, config, case, launch).result()
        return built

    def rehearse(self, built: Artifact, config: Config, case: Case, launch: Any) -> None:
        """Launch the fewest work-groups for which PoCL makes the same machine code as for the real grid."""
        from truetune.devices.opencl.context import context_for
        from truetune.devices.opencl.driver import as_candidate_failure
        from truetune.devices.opencl.memory import SharedMemory
        from truetune.devices.opencl.timer import OpenCLTimer

        context = context_for(self._device)
        if sum(launch.local_bytes) + built.usage["shared_bytes"] > context.handle.local_mem_size:
            return
        memory, timer = SharedMemory(context), OpenCLTimer(context, None)
        zeros = {each.name: memory.allocate(each.layout.nbytes) for each in case.arrays}
        grid = [
            math.ceil(_SMALL_GRID / size) if groups * size >= _SMALL_GRID else 1
            for groups, size in zip(launch.grid, launch.block, strict=True)
        ]
        with as_candidate_failure():
            buffers = {name: memory.argument(region) for name, region in zeros.items()}
            kernel = ready(self.load(built, config, case.workload), built, case, launch.local_bytes, buffers)
            timer.once(lambda: timer.enqueue(kernel, grid, launch.block), _REHEARSAL_S)

    def load(self, artifact: Artifact, config: Config, workload: Workload) -> Any:
        return self._compile(config, workload)

    def _code(self, program: Any, config: Config, workload: Workload) -> bytes:
        return digest(self._unit.fingerprint(), self._unit.build_key(config, workload)).encode()


def compiler_for(unit: OpenCLUnit, device: Device) -> OpenCLCompiler:
    limits = dict(device.limits)
    return (_PoclCompiler if limits.get("is_pocl") and limits.get("is_cpu") else OpenCLCompiler)(unit, device)


def ready(program: Any, built: Artifact, case: Case, local_bytes: Sequence[int], buffers: dict[str, Any]) -> Any:
    """Return an artifact's kernel with its arguments set. The buffers must outlive it."""
    from truetune.devices.opencl.driver import cl, name_of

    entry, parameters = built.details["entry"], built.details["parameters"]
    kernel = cl.Kernel(program, entry)
    for index, value in enumerate(bound(parameters, case, local_bytes, buffers, entry)):
        try:
            kernel.set_arg(index, cl.LocalMemory(value) if isinstance(value, int) else value)
        except cl.Error as error:
            raise InputError(
                f"{entry} takes {parameters[index]}, which its argument does not fit ({name_of(error)})."
            ) from None
    return kernel


def _with_source_lines(log: str, file: str, added_lines: int) -> str:
    """Name the user's file and line in the log of NVIDIA's compiler, which ignores #line and counts our lines too."""

    def place(found: re.Match[str]) -> str:
        line = int(found[1]) - added_lines
        return f"{file}:{line}:" if line > 0 else found[0]

    return re.sub(r"<kernel>:(\d+):", place, log)


def _with_unrolling(source: bytes, macros: Mapping[str, str]) -> bytes:
    """Spell out a parameter after `#pragma unroll`. As in CUDA, 0 leaves it to the compiler; here it would be an error.

    >>> [_with_unrolling(b"#pragma unroll U", {"U": value}) for value in "04"]
    [b'', b'#pragma unroll 4']
    """

    def spelt(found: re.Match[bytes]) -> bytes:
        value = macros.get(found[1].decode(), "")
        if not value.isdecimal():
            return found[0]
        return b"#pragma unroll %d" % int(value) if int(value) else b""

    return re.sub(rb"#[ \t]*pragma[ \t]+unroll[ \t]+(\w+)(?=[ \t\r]*(?:$|//|/\*))", spelt, source, flags=re.MULTILINE)


def _declaration(kernel: Any, index: int) -> str:
    from truetune.devices.opencl.driver import cl

    info = cl.kernel_arg_info
    space = cl.kernel_arg_address_qualifier.to_string(kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)).lower()
    type_name, name = kernel.get_arg_info(index, info.TYPE_NAME), kernel.get_arg_info(index, info.NAME)
    return f"__{space} {type_name} {name}".removeprefix("__private ")
