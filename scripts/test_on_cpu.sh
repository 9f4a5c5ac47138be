#!/usr/bin/env bash
# Runs a build's C++ tests under qemu, after checking which backends the emulated CPU gets.
# Usage: test_on_cpu.sh BUILD ARCHITECTURE CPU "BACKENDS" [TESTS [TESTS_TO_LEAVE_OUT]]
set -euo pipefail
programs=$1/tests/cpp
qemu=("qemu-$2" -cpu "$3")
cpu=$3
expected=$4
tests=${5:-*}
# qemu 7.2 fails an assertion of its own when a forked child starts a thread.
left_out='Fork.*'${6:+:$6}

found=$("${qemu[@]}" "$programs/list_backends" | xargs)
if [[ $found != "$expected" ]]; then
  echo "$cpu got the backends '$found', but should get '$expected'" >&2
  exit 1
fi
echo "$cpu: $found"
"${qemu[@]}" "$programs/samebits_tests" --gtest_brief=1 --gtest_filter="$tests-$left_out"
