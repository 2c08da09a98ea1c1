#!/usr/bin/env bash
# Runs every linter, and fails at the end if one did. BUILD must hold a build of everything.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(scripts/find-python.sh all)
failed=()

run() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

on_files() {
  local patterns
  IFS=' ' read -ra patterns <<<"$1"
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 "${@:2}"
}

run clang-format on_files '*.h *.cpp *.cuh *.cu' clang-format-14 --dry-run --Werror
run shellcheck on_files '*.sh .ci/run' shellcheck
run 'ruff format' "$python" -m ruff format --check .
run 'ruff check' "$python" -m ruff check .
run mypy "$python" -m mypy
run clang-tidy "$python" scripts/tidy.py "${BUILD:-build}" --jobs "${JOBS:-$(nproc)}"

if ((${#failed[@]} > 0)); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
