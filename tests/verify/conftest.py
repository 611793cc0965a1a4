import pytest
from jobs import opencl_device

from truetune.devices.host.memory import HostMemory


def gpu_memory():
    from truetune.backends.cuda.launcher import instruments
    from truetune.devices.cuda.devices import find_gpus

    return instruments(find_gpus()[0])[0]


def opencl_memory(kind="cpu"):
    """The memory of a GPU's driver, whose checks are OpenCL kernels. PoCL can run those too."""
    device = opencl_device(kind)
    from truetune.devices.opencl.context import context_for
    from truetune.devices.opencl.memory import OpenCLMemory

    return OpenCLMemory(context_for(device))


def opencl_gpu_memory():
    return opencl_memory("gpu")


@pytest.fixture(
    scope="module",
    params=[
        HostMemory,
        pytest.param(opencl_memory, marks=pytest.mark.xdist_group("opencl")),
        *(pytest.param(each, marks=pytest.mark.gpu) for each in (gpu_memory, opencl_gpu_memory)),
    ],
)
def memory(request):
    return request.param()
