#!/usr/bin/env bash
# Makes a Debian package of a tenant's programs and their units.
# Usage: build-guest-deb.sh DIRECTORY_OF_BINARIES PACKAGE
set -euo pipefail
umask 022

top=$(dirname "$0")/..
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

install -D -t "$root/usr/bin" "$1"/gangway-{guest,witness}
install -D -m 644 -t "$root/usr/lib/systemd/system" "$top"/guest-driver/units/*.service
install -D -m 644 -t "$root/usr/lib/udev/rules.d" "$top"/guest-driver/units/*.rules
install -D -m 644 -t "$root/usr/share/doc/gangway-guest" "$top"/docs/{guest-kernel,sealed-disks,threat-model}.md
install -m 644 "$top/LICENSE" "$root/usr/share/doc/gangway-guest/copyright"
install -d "$root/etc/gangway/disks"
"$top/packaging/pack.sh" "$root" "$top/packaging/debian/guest-control" "$2"
