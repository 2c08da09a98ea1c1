"""Runs each test in a fork of this process, which has imported an engine but never starts one.

Importing an engine takes several times as long as starting it, and a plug-in cannot be unloaded.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest
import tomllib

os.environ |= {
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork.
    "TORCH_COMPILE_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "NYBL_SERVE": "1",
}
os.environ.pop("NYBL_PRECISION", None)
SECONDS = 900


@pytest.fixture(scope="session", autouse=True)
def installed_entry_points(tmp_path_factory):
    """Announces pyproject.toml's entry points as pip would."""
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    lines = []
    for group, points in tomllib.loads(text)["project"]["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    folder = tmp_path_factory.mktemp("site") / "nybl-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: nybl\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("\n".join(lines))
    sys.path.append(str(folder.parent))


@pytest.fixture(autouse=True)
def log(tmp_path):
    """Where the test and all its processes print."""
    return tmp_path / "log"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a small random model, and transformers' float32 model of it."""
    import small_models

    def write(kind, seed=0, sinks=True):
        folder = tmp_path_factory.mktemp(kind)
        return str(folder), small_models.write(folder, kind, seed, sinks)

    return write


def pytest_pyfunc_call(pyfuncitem):
    given, test = pyfuncitem.funcargs, pyfuncitem.obj
    arguments = {name: given[name] for name in pyfuncitem._fixtureinfo.argnames}

    def run():
        os.setsid()
        file = os.open(given["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2, sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(file, stream)
        status = 0
        try:
            test(**arguments)
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    with contextlib.suppress(ProcessLookupError):
        try:
            wait_for(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # Also the engine's workers.
    process.join()
    if process.exitcode != 0:
        pytest.fail(given["log"].read_text(errors="replace")[-12000:], pytrace=False)
    return True


def wait_for(process):
    # `join` would also wait for the workers, which inherit the pipe that it watches.
    deadline = time.monotonic() + SECONDS
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
