"""Finding CUDA outside the usual places."""

import os
import subprocess
import sys

import pytest
from jobs import written

pytest.importorskip("cuda.pathfinder")

WITH_NOTHING_ELSE = """
import shutil, site, sys
import cuda.pathfinder
from truetune.backends.cuda import headers
from truetune.toolchain import nvcc

which, site.getsitepackages, site.ENABLE_USER_SITE = shutil.which, list, False
shutil.which = lambda path: which(path) if path.startswith(sys.argv[1]) else None
headers.nvrtc.version = lambda: (13, 0)
sys.path = [each for each in sys.path if "site-packages" not in each]
print(nvcc.find_nvcc(), *headers.header_folders(), sep="\\n")
"""


@pytest.mark.parametrize(("release", "is_used"), [(13000, True), (12080, False)])
def test_a_conda_environment_gives_nvcc_and_headers_of_nvrtcs_release(tmp_path, release, is_used):
    (program := written(tmp_path / "bin/nvcc", "#!/bin/sh")).chmod(0o700)
    include = tmp_path / f"targets/{os.uname().machine}-linux/include"
    (
        written(include / "cuda_runtime.h", ""),
        written(include / "cuda_runtime_api.h", f"#define CUDART_VERSION {release}"),
    )
    variables = os.environ | {"CONDA_PREFIX": str(tmp_path), "CUDA_HOME": str(tmp_path / "none"), "CUDACXX": ""}

    done = subprocess.run([sys.executable, "-c", WITH_NOTHING_ELSE, tmp_path], env=variables, capture_output=True)

    assert done.stdout.decode().splitlines() == [str(program), str(include)][: 1 + is_used], done.stderr
