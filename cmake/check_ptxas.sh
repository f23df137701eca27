#!/usr/bin/env bash
# Runs a compiler command, and fails if ptxas notes that it serialised wgmma, which would be correct but slow.
log=$("$@" 2>&1)
status=$?
[ -z "$log" ] || echo "$log" >&2
[ $status -ne 0 ] || ! grep -q "instructions are serialized" <<<"$log" || status=1
exit $status
