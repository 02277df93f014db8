#!/usr/bin/env bash
# Makes the root disk of a tenant's Debian, with nginx and cryptsetup, and packages to try in /root.
# Usage: build-tenant-disk.sh OUTPUT PACKAGE...
set -euo pipefail

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

"$(dirname "$0")/unpack-debian.sh" "$root" cryptsetup-bin dmsetup e2fsprogs kmod mount nginx openssl
cp "${@:2}" "$root/root/"
rm -f "$1"
PATH=$PATH:/usr/sbin mke2fs -q -t ext4 -d "$root" "$1" 1G
