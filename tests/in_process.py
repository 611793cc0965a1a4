"""Building and calling a C kernel without the workers of a tuning, which take far longer to start."""

import ctypes

import numpy as np

from truetune.backends.entry import ENTRY
from truetune.backends.library import load
from truetune.engine.session.options import Options
from truetune.engine.session.prepare import prepare
from truetune.workers.local import LocalCluster


def backend_of(job):
    return prepare(job, Options(), LocalCluster())[0].backend


def called_here(job, values):
    """Return the y that each config of a `doubling_job` gives for these values of x."""
    backend, results = backend_of(job), []
    for config in job.space:
        y, x, n = np.zeros(len(values), np.float32), np.float32(values), np.int32([len(values)])
        library = load(backend.build(config, job.workloads[0], backend.devices()[0]))
        library[ENTRY]((ctypes.c_void_p * 3)(*(each.ctypes.data for each in (y, x, n))))
        results.append(y.tolist())
    return results
