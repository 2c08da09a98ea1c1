#!/usr/bin/env bash
# Prints the path of a Python with the packages for "test", or for "all" checks. That is PYTHON if
# it has them, or else the one in VENV, which is made or completed first.
set -euo pipefail

scripts=$(dirname "$0")
python=${PYTHON:-python3}
venv=${VENV:-.venv}
modules=(torch numpy tqdm nanobind pytest hypothesis safetensors transformers matplotlib)
[[ $1 == test ]] || modules+=(gguf ruff mypy pip scikit_build_core)

print_if_complete() {
  "$1" - "${modules[@]}" 2>/dev/null <<'PYTHON'
import importlib.util, sys
if not all(importlib.util.find_spec(name) for name in sys.argv[1:]):
    sys.exit(1)
print(sys.executable)
PYTHON
}

# A copy of the requirements marks a finished install of those versions.
if print_if_complete "$python"; then
  exit 0
elif ! cmp -s "$scripts/requirements.txt" "$venv/requirements.txt"; then
  "$scripts/install-packages.sh" venv >&2
  "$python" -m venv "$venv" >&2
  "$venv/bin/python" -m pip install --progress-bar off -r "$scripts/requirements.txt" >&2
  cp "$scripts/requirements.txt" "$venv"
fi
print_if_complete "$venv/bin/python" || {
  echo "$0: $venv is damaged; delete it and try again" >&2
  exit 1
}
