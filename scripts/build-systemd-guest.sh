#!/usr/bin/env bash
# Makes an initramfs whose init hands over to Debian's systemd, with a package to try in /root.
# Usage: build-systemd-guest.sh STOCK_INITRAMFS PACKAGE OUTPUT
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$(dirname "$0")/unpack-debian.sh" "$work/system"
cp "$2" "$work/system/root/gangway.deb"
(cd "$work" && find . | cpio --create --format=newc --owner=0:0 --quiet) | cat "$1" - >"$3"
