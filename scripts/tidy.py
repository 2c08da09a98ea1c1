"""Runs clang-tidy on the project's C++ files in a build, skipping those that passed unchanged."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nybl" / "tidy"
# The commands are GCC's, and so are the compiler warnings that count.
TIDY = ["clang-tidy-14", "--quiet", "--extra-arg=-w"]


def fingerprint(entry: dict[str, str]) -> str:
    """Of all that the result depends on, but not of the checkout's folder."""
    command = shlex.split(entry["command"])
    command[command.index("-o") + 1] = "-"
    source = subprocess.run(
        [*command, "-E", "-C", "-dD"], cwd=entry["directory"], capture_output=True, check=True
    ).stdout
    settings = shlex.join(TIDY + command).encode() + (ROOT / ".clang-tidy").read_bytes()
    return hashlib.sha256((settings + source).replace(bytes(ROOT), b"")).hexdigest()


def passes(entry: dict[str, str], build: Path) -> bool:
    mark = PASSED / fingerprint(entry)
    if mark.exists():
        return True
    result = subprocess.run([*TIDY, "-p", build, entry["file"]], capture_output=True, text=True)
    if result.returncode == 0:
        mark.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("paths", nargs="*", help="only these folders or files of the repository")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *arguments.paths]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    sources = {ROOT / name for name in names if name.endswith(".cpp")}
    database = json.loads((arguments.build / "compile_commands.json").read_text())
    entries = {
        entry["file"]: entry for entry in database if Path(entry["file"]).resolve() in sources
    }
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda entry: passes(entry, arguments.build), entries.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
