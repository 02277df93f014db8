#!/usr/bin/env bash
# Runs each fuzz target under libFuzzer, for FUZZ_SECONDS or ten minutes. Inputs that reach new code,
# and any finding, are kept in target/fuzz.
# Usage: fuzz.sh [TARGET]...
set -euo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- rings messages block packets rules qcow2 sealed
host=$(rustc --print host-tuple)
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
# With a target named, build scripts stay free of these flags.
RUSTFLAGS="-Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --locked --target "$host" --target-dir target/fuzz --package gangway-fuzz --features libfuzzer

for target; do
    mkdir -p "target/fuzz/$target"
    FUZZ_TARGET=$target "target/fuzz/$host/debug/fuzz" "target/fuzz/$target" -max_len=4096 -len_control=0 \
        -max_total_time="${FUZZ_SECONDS:-600}" -timeout=20 -artifact_prefix="target/fuzz/$target-"
done
