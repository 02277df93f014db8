#!/usr/bin/env bash
# Makes a Debian package of a built daemon.
# Usage: build-deb.sh BINARY PACKAGE
set -euo pipefail
umask 022

packaging=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

DESTDIR=$root PREFIX=/usr "$packaging/install.sh" "$1"
mv "$root/usr/share/doc/gangway/"{LICENSE,copyright}
install -D -m 755 -t "$root/DEBIAN" "$packaging"/debian/{postinst,prerm,postrm}
echo /etc/gangway/gangway.toml >"$root/DEBIAN/conffiles"
"$packaging/pack.sh" "$root" "$packaging/debian/control" "$2"
