#!/bin/sh
# Runs a CUDA compile, and fails it if a kernel uses local memory or has its wgmma serialised.
# ptxas reports the latter as mere information, which no flag turns into an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if printf '%s\n' "$output" | grep -qE 'Local memory used|are serialized|wait is injected'; then
  echo "error: a kernel uses local memory or its wgmma is serialised (NYBL_WERROR)" >&2
  exit 1
fi
exit $status
