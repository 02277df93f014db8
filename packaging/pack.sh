#!/usr/bin/env bash
# Packs a tree whose programs are in usr/bin.
# Usage: pack.sh ROOT CONTROL_TEMPLATE PACKAGE
set -euo pipefail

root=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

programs=("$root"/usr/bin/*)
strip "${programs[@]}"
version=$("${programs[0]}" --version)
mkdir -p "$work/debian" "$root/DEBIAN"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "${programs[@]}" 2>/dev/null)
sed -e "s/@version@/${version#* }/" -e "s/@architecture@/$(dpkg --print-architecture)/" \
    -e "s/@libraries@/${libraries#*=}/" -e "s/@size@/$(du -sk "$root" | cut -f 1)/" "$2" >"$root/DEBIAN/control"
dpkg-deb --root-owner-group --build "$root" "$3"
