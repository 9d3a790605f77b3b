"""Runs ranks that no launcher supervises, so that a test sees what every one of them does after a failure."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from autopar.runtime.control.job import serve_store

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def unsupervised(module, function, count, hosts=None):
    """Start `module.function()` on `count` ranks by the usual variables. `hosts` gives each rank's pretended host."""
    store = serve_store()
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank in range(count):
            process = subprocess.Popen(
                [sys.executable, "-W", "error::ResourceWarning", "-c", f"import {module}; {module}.{function}()"],
                env={**os.environ, **shared, "RANK": str(rank), "GROUP_RANK": str(hosts[rank] if hosts else 0)},
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            processes.append(process)
        yield processes


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
