#!/usr/bin/env bash
# Gathers what the ablation boots: the patched kernel with and without the trusted read, and an
# initramfs with nginx and Redis.
# Usage: build-servers-guest.sh OUTPUT_DIRECTORY PROBE
set -euo pipefail

scripts=$(realpath "$(dirname "$0")")
patched=$("$scripts/../guest-driver/linux/build.sh" built-in)
two_reads=$("$scripts/../guest-driver/linux/build.sh" two-reads)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Unpacked and not installed, which would start a server on this machine.
(cd "$work" && "$scripts/download-package.sh" nginx && dpkg-deb --extract ./*.deb .)
# Redis is one program, which goes by its name.
ln -s "$(command -v redis-check-rdb)" "$work/redis-server"
"$scripts/build-guest.sh" "$1" "$2" openssl "$work/usr/sbin/nginx" "$work/redis-server"
cp "$patched" "$1/patched"
cp "$two_reads" "$1/two-reads"
