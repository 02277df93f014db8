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
strip "$root/usr/bin/gangway"
mv "$root/usr/share/doc/gangway/"{LICENSE,copyright}
install -D -m 755 -t "$root/DEBIAN" "$packaging"/debian/{postinst,prerm,postrm}
echo /etc/gangway/gangway.toml >"$root/DEBIAN/conffiles"

version=$("$1" --version)
mkdir "$work/debian"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/gangway" 2>/dev/null)
sed -e "s/@version@/${version#* }/" -e "s/@architecture@/$(dpkg --print-architecture)/" \
    -e "s/@libraries@/${libraries#*=}/" -e "s/@size@/$(du -sk "$root" | cut -f 1)/" \
    "$packaging/debian/control" >"$root/DEBIAN/control"
dpkg-deb --root-owner-group --build "$root" "$2"
