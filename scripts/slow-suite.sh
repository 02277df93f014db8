#!/usr/bin/env bash
# Runs a slow make target, unless a record shows that it has passed on the very same inputs.
# Usage: slow-suite.sh test-package|test-guest [--always]
set -euo pipefail
cd "$(dirname "$0")/.."

suite=$1
records=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/passed

# What a suite cannot read is listed, so that a new file counts until someone decides otherwise.
case $suite in
test-package) unread=(benches examples fuzz/src fuzz/tests guest-driver/linux) ;;
test-guest) unread=(benches examples fuzz/src fuzz/tests README.md) ;;
*)
    echo "slow-suite: unknown suite '$suite'" >&2
    exit 1
    ;;
esac

inputs() {
    {
        rustc --version
        qemu-system-x86_64 --version
        uname -r
        echo "${LINUX_TREE:-}"
        sha256sum target/guest/vmlinuz
        # Executable bits count too. A file that was deleted but is still tracked shows as an error.
        git ls-files -z --cached --others --exclude-standard -- "${unread[@]/#/:!}" | sort -z |
            xargs -0 sh -c 'stat -c "%A %n" "$@" | cut -c 4,11-; sha256sum "$@"; true' sh 2>&1
    } | sha256sum | cut -c 1-16
}

# Without git there is no list of the inputs, and so no record.
git rev-parse --is-inside-work-tree &>/dev/null || exec make "$suite"

before=$(inputs)
record=$records/$suite-$before
if [[ -e $record && ${2:-} != --always ]]; then
    echo "Left out: make $suite, which passed on the same inputs ($before) at $(<"$record")."
    echo "'make check-all' leaves nothing out."
    exit 0
fi

rm -f "$record"
# These would narrow the suite.
env -u MAKEFLAGS -u ONLY -u SKIP make "$suite" ${INSTALL:+"INSTALL=$INSTALL"}
if [[ $(inputs) == "$before" ]]; then
    mkdir -p "$records"
    date --utc --iso-8601=minutes >"$record"
fi
