"""Runs the `nybl` command of the build folder that NYBL_BUILD names."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest


class Command:
    def __init__(self, build):
        self.build = build

    def run(self, arguments, **environment):
        return subprocess.run(
            [self.build / "nybl", *shlex.split(arguments)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def json(self, arguments, status=0, **environment):
        result = self.run(f"{arguments} --json", **environment)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def checked(self, arguments):
        """The report of a run whose check passed."""
        report = self.json(f"{arguments} --iterations 1 --warmup 0 --warm")
        assert report["check"]["passed"]
        assert report["check"]["error"] <= report["check"]["tolerance"]
        return report

    def fault(self, name):
        """The environment in which faulty.cpp stands in for the operations."""
        return {
            "FAULT": name,
            "LD_PRELOAD": str(self.build / "tests/cli/libnybl_faulty.so"),
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }

    def error(self, arguments):
        result = self.run(arguments)
        assert (result.returncode, result.stdout) == (2, ""), result.stderr
        return result.stderr


@pytest.fixture(scope="session")
def command():
    return Command(Path(os.environ.get("NYBL_BUILD", Path(__file__).parents[2] / "build")))


@pytest.fixture(scope="session")
def backends(command):
    return {backend["name"]: backend for backend in command.json("info")["backends"]}


@pytest.fixture
def gpu(backends):
    if not backends["hopper"]["devices"]:
        pytest.skip("no Hopper GPU: " + backends["hopper"]["description"])
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"
