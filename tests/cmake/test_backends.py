"""Which back ends a build has. Scripts on the PATH stand in for nvidia-smi and an old nvcc."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REGISTRY = "src/core/registry.cpp"


class Build:
    def __init__(self, folder):
        self.tools, self.folder = folder, folder / "build"
        inherited = {"CMAKE_FLAGS", "CUDACXX", "MAKEFLAGS"}
        self.environment = {k: v for k, v in os.environ.items() if k not in inherited}
        self.environment["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def tool(self, name, script):
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def run(self, *command):
        result = subprocess.run(
            command, cwd=ROOT, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return " ".join((result.stdout + result.stderr).split())

    def configure(self, *options):
        return self.run("cmake", "-G", "Ninja", "-B", self.folder, "-DNYBL_CLI=OFF", *options)

    def commands(self):
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        return {os.path.relpath(entry["file"], ROOT): entry["command"] for entry in entries}

    def has_hopper(self):
        return any(name.startswith("src/hopper/") for name in self.commands())


@pytest.fixture
def build(tmp_path):
    return Build(tmp_path)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_only_usable_back_ends_and_then_all(build):
    for answer in ("exit 9", "echo 8.9"):
        build.tool("nvidia-smi", answer)
        assert "leaving out the Hopper back end" in build.configure("-DNYBL_USABLE_ONLY=ON")
        assert not build.has_hopper()
    first = build.commands()

    assert "leaving out" not in build.configure("-DNYBL_USABLE_ONLY=OFF")
    assert build.has_hopper()
    then = build.commands()
    assert [name for name in first if first[name] != then[name]] == [REGISTRY]

    build.tool("nvidia-smi", "echo 8.0; echo 9.0")
    assert "leaving out the Hopper" not in build.configure("-DNYBL_USABLE_ONLY=ON")
    assert build.has_hopper()


def test_make_run_takes_no_back_end_from_a_finished_build(build):
    def steps(target):
        return build.run("make", "--dry-run", target, f"BUILD={build.tools}")

    assert "-DNYBL_USABLE_ONLY=ON" in steps("run")
    assert "-DNYBL_USABLE_ONLY=OFF" in steps("test")
    build.tool("nybl", "")
    assert "NYBL_USABLE_ONLY" not in steps("run")


def test_an_old_nvcc_is_named_with_both_versions(build):
    build.tool("nvcc", "echo 'Cuda compilation tools, release 12.4, V12.4.131'")
    build.environment["CUDACXX"] = str(build.tools / "nvcc")
    output = build.configure("-DNYBL_GFX950=OFF")
    assert f"needs nvcc 12.8 or later; {build.tools}/nvcc is 12.4" in output
    assert not build.has_hopper()

    target = f"CMakeFiles/nybl.dir/{REGISTRY}.o"
    build.run("cmake", "--build", build.folder, "--target", target)
    strings = (build.folder / target).read_bytes().split(b"\0")
    assert any(b"12.4" in message and b"12.8" in message for message in strings)
