#!/usr/bin/env bash
# Prints the path of a Python with the packages for "test", or for "all" checks. That is PYTHON if
# it has them, or else the one in VENV, which is made or completed first. "newest" is always in
# VENV-newest, and has all of them with the versions of requirements-newest.txt.
set -euo pipefail

scripts=$(dirname "$0")
venv=${VENV:-.venv}
requirements=(-r "$scripts/requirements.txt")
modules=(torch numpy tqdm nanobind pytest hypothesis safetensors transformers peft accelerate)
modules+=(matplotlib)
[[ $1 == test ]] || modules+=(gguf compressed_tensors ruff mypy pip scikit_build_core)

print_if_complete() {
  "$1" - "${modules[@]}" 2>/dev/null <<'PYTHON'
import importlib.util, sys
if not all(importlib.util.find_spec(name) for name in sys.argv[1:]):
    sys.exit(1)
print(sys.executable)
PYTHON
}

if [[ $1 == newest ]]; then
  venv+=-newest
  requirements+=(--overrides "$scripts/requirements-newest.txt")
elif print_if_complete "${PYTHON:-python3}"; then
  exit 0
fi
"$scripts/make-venv.sh" "$venv" "${requirements[@]}" >&2
print_if_complete "$venv/bin/python" || {
  echo "$0: $venv is damaged; delete it and try again" >&2
  exit 1
}
