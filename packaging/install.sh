#!/usr/bin/env bash
# Installs a built daemon with its units, manual and completions. An existing configuration is kept.
# Usage: [DESTDIR=ROOT] [PREFIX=/usr/local] install.sh BINARY
set -euo pipefail

binary=$(realpath "$1")
cd "$(dirname "$0")"
prefix=${PREFIX:-/usr/local}
root=${DESTDIR:-}

put() {
    install -D -m 644 /dev/stdin "$root$prefix/$1"
}

install -D -m 755 "$binary" "$root$prefix/bin/gangway"
sed "s|/usr/bin/|$prefix/bin/|" gangway.service | put lib/systemd/system/gangway.service
sed -f instance.sed "$root$prefix/lib/systemd/system/gangway.service" | put lib/systemd/system/gangway@.service
install -D -m 755 -t "$root$prefix/share/gangway" libvirt-hook
put lib/sysusers.d/gangway.conf <gangway.sysusers
"$binary" man | sed "s|/usr/share/|$prefix/share/|" | gzip -9n | put share/man/man8/gangway.8.gz
"$binary" completions bash | put share/bash-completion/completions/gangway
"$binary" completions zsh | put share/zsh/vendor-completions/_gangway
"$binary" completions fish | put share/fish/vendor_completions.d/gangway.fish
install -D -m 644 -t "$root$prefix/share/doc/gangway" ../README.md ../LICENSE
install -D -m 644 -t "$root$prefix/share/doc/gangway/docs" ../docs/*.md
install -D -m 644 -t "$root$prefix/share/doc/gangway/docs/charts" ../docs/charts/*.svg
[[ -e $root/etc/gangway/gangway.toml ]] || sed "s|/usr/share/|$prefix/share/|" gangway.toml | install -D -m 644 /dev/stdin "$root/etc/gangway/gangway.toml"

if [[ -z $root && -d /run/systemd/system ]]; then
    systemd-sysusers gangway.conf
    systemctl daemon-reload
    echo "Start it with: systemctl enable --now gangway"
fi
