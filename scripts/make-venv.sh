#!/usr/bin/env bash
# make-venv.sh FOLDER ARGUMENTS...
# Makes FOLDER an environment with `uv pip install ARGUMENTS...`, unless it has been made from the
# same requirement files. uv downloads side by side, and environments share what they have in common.
set -euo pipefail

python=${PYTHON:-python3}
venv=$1
shift

requirements() {
  for argument in "$@"; do
    [[ ! -f $argument ]] || cat "$argument"
  done
}

# A copy of the requirements marks a finished install of those versions.
if requirements "$@" | cmp -s - "$venv/requirements.txt"; then
  exit 0
fi

"$(dirname "$0")/install-packages.sh" venv
"$python" -m venv "$venv"
rm -f "$venv/requirements.txt"
"$venv/bin/python" -m pip install --quiet 'uv~=0.13.15'

# uv reads none of pip's settings.
index=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
[[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300} "$venv/bin/uv" pip install --system-certs --no-progress \
  --python "$venv/bin/python" "$@"
requirements "$@" >"$venv/requirements.txt"
