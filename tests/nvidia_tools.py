"""NVRTC with the headers of NVIDIA's wheels, and ptxas. Importing this skips a test where NVRTC is missing."""

import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from truetune.backends.cuda.headers import header_folders

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


def include_flags():
    if not any((folder / "cub").is_dir() for folder in header_folders()):
        pytest.skip("needs the CCCL headers")
    return [f"-I{folder}" for folder in header_folders()]


def to_ptx(source, *flags, arch="90"):
    options = [f"-arch=compute_{arch}", "-std=c++17", "--device-int128", *include_flags(), *flags]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def ints(ptx, name):
    """Return the initial values of a global array of int."""
    size, listed = re.search(rf"\.b8 {name}\[(\d+)\] = \{{(.*?)\}}", ptx).groups()
    data = bytes(map(int, listed.split(","))).ljust(int(size), b"\0")
    return [value for (value,) in struct.iter_unpack("<i", data)]


def assemble(ptx, *flags):
    """Return ptxas's finished process: its report is in `stderr`."""
    ptxas = shutil.which("ptxas") or pytest.skip("needs the CUDA toolkit")
    arch = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch={arch}", *flags, "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    if "Unsupported .version" in done.stderr:
        pytest.skip("needs a CUDA toolkit as new as NVRTC")
    return done
