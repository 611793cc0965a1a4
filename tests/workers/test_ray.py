"""Tuning C kernels on a real Ray cluster, through the command line."""

import json
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import candidates
import pytest
from processes import descendants, is_running, wait_until
from ray_nodes import Nodes, free_port, private_environment

import truetune as tt
from truetune.demo import c_job
from truetune.store import Store

pytestmark = [
    pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray: install truetune[ray]"),
    pytest.mark.skipif(sys.platform != "linux", reason="finds a node's processes in /proc"),
    pytest.mark.xdist_group("ray"),
]

# It sleeps for MS milliseconds, states that time for the timer of scripted.py, and notes where it ran.
KERNEL = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "factor.h"
void twice(float *y, const float *x, int n) {
    FILE *log = fopen(LOG, "a");
    fprintf(log, "%s %d %s\\n", getenv("NODE"), MS, getenv("OMP_NUM_THREADS") ? "limited" : "free");
    fclose(log);
    puts("a kernel prints");
    if (MS == -1) *(volatile int *)0 = 0;
    while (MS == -2) pause();
    const int micros = abs(MS) * (getenv("SLOWER") ? 1300 : 1000);
    usleep(micros);
    char stated[16];
    snprintf(stated, sizeof stated, "%d", micros);
    setenv("SCRIPTED_MICROS", stated, 1);
    for (int i = 0; i < n; i++) y[i] = (MS == -3 ? 3 : FACTOR) * x[i];
}
"""
JOB = """
import dataclasses, os
import numpy as np
import truetune as tt
from scripted import ScriptedBackend, ScriptedKernel
from truetune.core.backend import Device
from truetune.core.traits import Building, Hosting
import sibling

os.remove("sibling.py")  # the nodes share this disk, where real ones would not
print("a job prints")


class OnGpus(ScriptedBackend):
    def devices(self):
        return [Device("pretend GPU", uuid=os.environ["CUDA_VISIBLE_DEVICES"])]

    def build(self, *arguments):
        seen = {{os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")}}
        with open({builds!r}, "a") as log:
            print(os.environ["NODE"], *seen, file=log)
        return super().build(*arguments)

    def open(self, device, case):
        assert os.environ["GPU_DEVICE_ORDINAL"] == device.uuid  # which alone hides a GPU from AMD's OpenCL
        return super().open(device, case)


class GpuKernel(tt.CKernel):
    building = Building(cached=False)

    def backend(self, job, cases):
        backend = OnGpus(self, job, cases)
        backend.traits = dataclasses.replace(backend.traits, hosting=Hosting(gpus=1), building=self.building)
        return backend


class BuiltOnGpu(GpuKernel):
    building = Building(cached=False, opens_gpu=True)


x = np.arange(100_000, dtype=np.float32)
job = tt.Job(
    {kind}("twice.c", "twice", flags=sibling.flags, compiler={compiler!r}),
    tt.Space({{"MS": {values}}}, default={{"MS": {values}[0]}}),
    arguments={{"y": tt.Out(np.empty_like(x)), "x": x, "n": np.int32(len(x))}},
    reference=lambda x: {{"y": 2 * x}},
    compare=sibling.equal,
)
"""
SIBLING = """
def flags():
    return ['-DLOG="{log}"']

def equal(actual, expected):
    return bool((actual == expected).all())
"""


class Project:
    def __init__(self, folder, environment):
        self.folder, self.log, self.db = folder, folder / "launches", folder / "truetune.db"
        self._environment = environment
        self.log.touch()
        (folder / "twice.c").write_text(KERNEL)
        (folder / "factor.h").write_text("#define FACTOR 2\n")

    def start(self, address, values, *flags, kind="ScriptedKernel", compiler=None):
        (self.folder / "job.py").write_text(
            JOB.format(kind=kind, values=values, compiler=compiler, builds=str(self.folder / "builds"))
        )
        (self.folder / "sibling.py").write_text(SIBLING.format(log=self.log))
        return self.run("tune", "job.py", "--ray", address, "--json", "--strategy", "exhaustive", "--seed", "0", *flags)

    def run(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, "-m", "truetune", *command], cwd=self.folder, env=self._environment, **pipes
        )

    def launches(self):
        return [line.split() for line in self.log.read_text().split("\n")[:-1]]

    def take_builds(self):
        """Return the node of each build so far, with the GPUs that it saw."""
        lines = (self.folder / "builds").read_text().splitlines()
        (self.folder / "builds").unlink()
        return set(lines)

    def configs_on(self, node):
        return {int(ms) for where, ms, _ in self.launches() if where == node}

    def record(self):
        with Store(self.db, read_only=True) as store:
            return store.jobs()[0].record()


def finish(driver):
    try:
        return driver.communicate(timeout=300)
    finally:
        driver.kill()


def result_of(driver):
    """Standard output must hold one line of JSON and nothing else."""
    out, err = finish(driver)
    assert driver.returncode == 0, err
    return json.loads(out)


def refusal_of(driver):
    out, err = finish(driver)
    assert (driver.returncode, out) == (2, ""), err
    assert "Traceback" not in err
    return err


def statuses(result):
    return {trial["config"]["MS"]: trial["status"] for trial in result["trials"]}


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        nodes.environment.pop("OMP_NUM_THREADS", None)
        nodes.start("quick")
        nodes.start("slow", SLOWER="1")
        nodes.wait()
        yield nodes


@pytest.fixture
def project(tmp_path, nodes):
    return Project(tmp_path, nodes.environment)


@pytest.fixture
def alone(tmp_path):
    """A project with no cluster."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        yield Project(tmp_path, private_environment(folder) | {"NODE": "local"})


@pytest.mark.long
def test_candidates_are_spread_over_the_nodes_with_their_helpers(nodes, project):
    lacks_the_helper = "if 'NODE' not in os.environ: os.remove('helper.py')"
    candidates.old(project.folder, f"{candidates.OLD}\n{lacks_the_helper}")
    (project.folder / "helper.py").write_text("SCALE = 1")
    note = f"import helper; print(os.environ['NODE'], 0, 0, file=open({str(project.log)!r}, 'a'), flush=True)"
    candidates.candidate(project.folder / "a.py", 100, "np.sin(x) * helper.SCALE", top=note)
    candidates.candidate(project.folder / "b.py", top=f"{note}; os.abort()")

    out, err = finish(
        project.run("compare", "old.py:f", "a.py:f", "b.py:f", "a.py:f", "--ray", nodes.address, "--json")
    )

    assert [json.loads(line)["verdict"] for line in out.splitlines()] == ["faster", "wrong", "faster"], out + err
    assert {node for node, *_ in project.launches()} == {"quick", "slow"}


@pytest.mark.long
def test_a_node_30_percent_slower_does_not_change_the_ranking(nodes, project):
    values = [104, 48, 58, 70, 85]  # neighbours differ by less than the nodes do

    result = result_of(project.start(nodes.address, values))

    ranked = sorted(result["trials"], key=lambda trial: -trial["score"])
    assert [trial["config"]["MS"] for trial in ranked] == sorted(values)
    assert (result["verdict"], result["best"]) == ("faster", {"MS": 48})
    assert all(project.configs_on(node) > {104} for node in ("quick", "slow"))
    assert len({round.device for round in project.record().rounds if round.confirms}) == 1
    assert {threads for *_, threads in project.launches()} == {"free"}


@pytest.mark.long
def test_a_function_goes_to_the_nodes_with_the_modules_beside_its_job_and_gets_a_pick_for_each_size(nodes, project):
    (project.folder / "waiting.py").write_text("import scripted\ndef wait(ms): scripted.spend(1000 * ms)")
    (project.folder / "function.py").write_text(
        "import numpy as np, truetune as tt, waiting\n"
        "def double(x, MS): return waiting.wait(abs(MS)) or x * (MS > 0 and (MS > 1 or len(x) < 64))\n"
        "space = tt.Space({'MS': [6, 1, -1]}, default={'MS': 6})\n"
        "job = tt.Job(tt.Function(double), space, workloads={'n': [62, 64]}, arguments=lambda n: {'x': np.arange(n)})"
    )

    result = result_of(project.run("tune", "function.py", "--ray", nodes.address, "--json", "--each"))

    assert (statuses(result), result["best"]) == ({6: "ok", 1: "ok", -1: "wrong"}, {"MS": 6})
    assert [each["best"] for each in result["picks"]] == [{"MS": 1}, {"MS": 6}]


@pytest.mark.long
def test_bad_variants_keep_their_status_cost_no_device_and_leave_no_files(nodes, project):
    result = result_of(project.start(nodes.address, [3, -1, -2, -3, 1]))

    assert statuses(result) == {3: "ok", -1: "crashed", -2: "timeout", -3: "wrong", 1: "ok"}
    assert "SIGSEGV" in next(trial["detail"] for trial in result["trials"] if trial["status"] == "crashed")
    assert not [warning for warning in result["warnings"] if "lost" in warning]
    wait_until(lambda: not list(nodes.folder.glob("*/tmp/truetune-*")), 30)


@pytest.mark.long
def test_a_node_killed_in_mid_run_loses_nothing(nodes, project):
    values = [4, 1, *range(5, 20)]
    nodes.start("doomed")
    nodes.wait()
    driver = project.start(nodes.address, values)
    wait_until(lambda: project.configs_on("doomed") - {4} or driver.poll() is not None)

    nodes.kill("doomed")

    result = result_of(driver)
    assert statuses(result) == dict.fromkeys(values, "ok")
    assert result["best"] == {"MS": 1}
    assert [warning for warning in result["warnings"] if warning.startswith("Device doomed was lost")]


@pytest.mark.long
def test_a_killed_driver_resumes(nodes, project):
    values = [4, 1, *range(5, 30)]  # more than the baseline's builds and one batch, whose trials end together
    driver = project.start(nodes.address, values)
    wait_until(lambda: (project.launches() and len(project.record().trials) > 2) or driver.poll() is not None)
    driver.kill()
    finish(driver)
    stored = len(project.record().trials)

    result = result_of(project.start(nodes.address, values))

    assert 2 < stored < len(values)
    assert (result["reused"], result["measured"]) == (stored, len(values) - stored)
    assert statuses(result) == dict.fromkeys(values, "ok")


@pytest.mark.long
def test_a_node_with_another_compiler_is_left_out(nodes, project):
    compiler = project.folder / "cc"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 1$SLOWER" || exec cc "$@"\n')
    compiler.chmod(0o755)
    cached = set(nodes.folder.glob("slow/cache/builds/*/*"))

    result = result_of(project.start(nodes.address, [2, 1, 3, 4], compiler=str(compiler)))

    assert "Node slow was left out: its compiler or libraries differ from this machine's." in result["warnings"]
    assert {node for node, *_ in project.launches()} == {"quick"}
    assert set(nodes.folder.glob("slow/cache/builds/*/*")) == cached


@pytest.mark.long
def test_each_gpu_measures_and_no_builder_sees_a_gpu_that_the_job_does_not_hold(nodes, project):
    assert "has no GPU" in refusal_of(project.start(nodes.address, [2, 1], kind="GpuKernel"))
    nodes.start("gpus", cpus=0, gpus=2, CUDA_VISIBLE_DEVICES="3,5")  # Ray only counts them
    nodes.wait()
    try:
        driver = project.start(nodes.address, [4, 1, *range(5, 12)], kind="GpuKernel")
        out, err = finish(driver)
        elsewhere = project.take_builds()
        result_of(project.start(nodes.address, [1], "--devices", "1", "--db", "other.db", kind="BuiltOnGpu"))
    finally:
        nodes.kill("gpus")

    assert elsewhere and elsewhere <= {"quick -1", "slow -1"}
    assert project.take_builds() == {"gpus 5"}
    assert json.loads(out)["best"] == {"MS": 1}
    assert "gpus:3=" in err and "gpus:5=" in err
    assert {round.device for round in project.record().rounds} == {"gpus:3", "gpus:5"}
    assert {node for node, *_ in project.launches()} == {"gpus"}


@pytest.mark.long
def test_local_starts_a_cluster_and_stops_it(alone):
    driver = alone.start("local", [20, 1])
    wait_until(lambda: alone.launches() or driver.poll() is not None)
    processes = descendants(driver.pid)

    assert result_of(driver)["best"] == {"MS": 1}
    assert len(processes) > 3
    wait_until(lambda: not any(map(is_running, processes)), 30)


def test_a_closed_port_is_a_clear_error(alone):
    address = f"127.0.0.1:{free_port()}"

    assert f"no Ray cluster answers at {address}" in refusal_of(alone.start(address, [1]))


def test_a_silent_port_is_a_clear_error(alone):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "no answer in 4 s" in refusal_of(alone.start(f"127.0.0.1:{silent.getsockname()[1]}", [1]))


def test_a_port_that_is_not_rays_is_a_clear_error(alone):
    with socket.create_server(("127.0.0.1", 0)) as server:
        driver = alone.start(f"127.0.0.1:{server.getsockname()[1]}", [1])
        server.settimeout(120)
        with server.accept()[0] as channel:
            channel.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "is not the head of a Ray cluster" in refusal_of(driver)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:1", "", "auto", 6379])
def test_a_malformed_address_is_refused(address, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    with pytest.raises(tt.InputError, match="address"):
        tt.tune(c_job(), ray=address)


@pytest.mark.gpu
def test_the_cuda_gemm_is_tuned_through_ray(alone):
    job = Path(__file__).parents[2] / "examples" / "gemm" / "large.py"  # it imports the module beside it
    flags = ["--ray", "local", "--budget", "24", "--strategy", "random", "--seed", "0", "--json", "--db", alone.db]

    result = result_of(alone.run("tune", job, *flags))

    print({name: value for name, value in result.items() if name != "trials"})
    assert (result["measured"], result["verified"]) == (24, "reference")
    assert result["verdict"] in ("faster", "keep_default")
    assert sum(trial["status"] == "ok" for trial in result["trials"]) >= 3
    assert not {trial["status"] for trial in result["trials"]} & {"crashed", "wrong", "unwritten"}
    assert {round.device.rpartition(":")[0] for round in alone.record().rounds} == {"127.0.0.1"}
