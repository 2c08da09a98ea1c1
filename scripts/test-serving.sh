#!/usr/bin/env bash
# Tests the plug-ins in the real engines, on the CPU. BUILD must hold the Python package.
# With --install it only makes the environment.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(scripts/find-python.sh test)
venv=${VENV:-.venv}-serving
lists=(tests/serving/requirements.txt tests/serving/engines.txt)
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

# A copy of the lists marks a finished install of those versions.
if ! cat "${lists[@]}" | cmp -s - "$venv/requirements.txt"; then
  "$python" -m venv --without-pip "$venv"
  # torch, pytest and pip come from the main environment; what is installed here goes first.
  "$python" -c "$packages" >"$("$venv/bin/python" -c "$packages")/main.pth"
  install=("$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts)
  "${install[@]}" -r "${lists[0]}"
  "${install[@]}" --no-deps -r "${lists[1]}"
  cat "${lists[@]}" >"$venv/requirements.txt"
fi
[[ ${1:-} != --install ]] || exit 0

PYTHONPATH=$(realpath "${BUILD:-build}")/python
export PYTHONPATH
unset PYTHONDONTWRITEBYTECODE
# The engines cannot share a process.
"$venv/bin/python" -m pytest tests/serving/test_{shared,vllm_*}.py
"$venv/bin/python" -m pytest tests/serving/test_sglang_*.py
