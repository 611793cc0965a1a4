"""A real Ray cluster on loopback. Each node has its own environment, build cache and temporary files."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from processes import descendants, wait_until

import truetune

_NODE = """
import json, sys
from truetune.workers.ray.connection import kept_to_this_machine
with kept_to_this_machine():
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    settings = json.loads(sys.argv[1])
    node = Node(RayParams(**settings), head="gcs_address" not in settings, spawn_reaper=False)
print("node started", flush=True)
sys.stdin.read()  # so that it stops even if the tests are killed
"""
_AGENT_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
_SETTINGS = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 200_000_000,
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
    "min_worker_port": 0,
    "max_worker_port": 0,
}


def private_environment(folder):
    """Return an environment in which Ray stays on loopback, and keeps its files in one folder."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    paths = [Path(truetune.__file__).parents[1], Path(__file__).parent]  # the package, and the tests' helpers
    paths += os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return kept | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in paths if each),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_AUTO_CONNECT": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Nodes:
    """Starts with a head that has no CPU, so that every other node can be lost."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, as it holds Unix sockets
        self.address = f"127.0.0.1:{free_port()}"
        self.environment = private_environment(self.folder)
        self._running = {}

    def __enter__(self):
        try:
            self.start("head", cpus=0)
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start(self, name, cpus=1, gpus=0, **environment):
        own = self.folder / name
        (own / "tmp").mkdir(parents=True)
        role = {"gcs_address": self.address} if self._running else {"gcs_server_port": int(self.address.split(":")[1])}
        settings = _SETTINGS | role | {"node_name": name, "num_cpus": cpus, "num_gpus": gpus}
        settings |= {"raylet_socket_name": str(own / "raylet"), "plasma_store_socket_name": str(own / "plasma")}
        # Left to choose its agents' ports, a node dies unless they report them within seconds.
        settings |= {f"{each}_port": free_port() for each in _AGENT_PORTS}
        environment |= {"NODE": name, "TMPDIR": str(own / "tmp"), "TRUETUNE_CACHE_DIR": str(own / "cache")}
        with open(own / "log", "w") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-c", _NODE, json.dumps(settings)],
                env=self.environment | {"RAY_health_check_period_ms": "500"} | environment,
                cwd=own,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def wait(self):
        """Wait until every node that was started is up."""
        for name, process in self._running.items():
            log = self.folder / name / "log"
            wait_until(lambda: "node started" in log.read_text() or process.poll() is not None)  # noqa: B023
            assert process.poll() is None, log.read_text()

    def kill(self, name):
        """Kill all that a node runs, its kernels first, as a machine that shuts down may."""
        process = self._running.pop(name)
        for pid in descendants(process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.kill()
        process.communicate()

    def __exit__(self, *error):
        for name in reversed(list(self._running)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)
