#!/usr/bin/env bash
# Runs a program as root, with sudo if need be, and removes its TMPDIR however it ends.
set -euo pipefail

# Root's PATH, for ip and losetup.
export PATH=$PATH:/usr/sbin:/sbin
if ((EUID != 0)); then
    exec sudo --preserve-env env PATH="$PATH" "$0" "$@"
fi

TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
"$@"
