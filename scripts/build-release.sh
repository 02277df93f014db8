#!/usr/bin/env bash
# Builds the daemon of an earlier release from the repository's history, once for each machine.
# Usage: build-release.sh COMMIT OUTPUT
set -euo pipefail

kept=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/releases/$1
if [[ ! -x $kept ]]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    git archive "$1" | tar --extract --directory="$work"
    (cd "$work" && CARGO_TARGET_DIR=target cargo build --locked --package gangway \
        --config profile.dev.opt-level=0 --config profile.dev.debug=false)
    install -D "$work/target/debug/gangway" "$kept"
fi
install -D "$kept" "$2"
