#!/usr/bin/env bash
# Unpacks a small Debian with systemd, whose second serial port runs what it is told.
# Usage: unpack-debian.sh ROOT [PACKAGE]...
set -euo pipefail

scripts=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$1

echo "Downloading a small Debian"
mkdir -p "$work/packages/partial" "$root"/usr/{bin,sbin,lib,lib64}
apt-get install -qq --download-only --no-install-recommends -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State::status=/dev/null -o Dir::Cache::archives="$work/packages" \
    base-files base-passwd bash coreutils dash diffutils dpkg findutils grep gzip init-system-helpers iproute2 \
    libc-bin perl-base sed systemd tar udev util-linux "${@:2}"
# Only a test that wants udev unpacks it.
install -D "$work"/packages/udev_*.deb "$root/root/udev.deb"
rm "$work"/packages/udev_*.deb
ln -s usr/{bin,sbin,lib,lib64} "$root"
for package in "$work"/packages/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
    # So that dpkg can check what a package depends on.
    { dpkg-deb --field "$package" | grep -v '^Multi-Arch:' && printf 'Status: install ok installed\n\n'; } >>"$work/status"
    install -D -m 644 /dev/null "$root/var/lib/dpkg/info/$(dpkg-deb --field "$package" Package).list"
done
mv "$work/status" "$root/var/lib/dpkg/"

# No package is configured, so this stands in for what their scripts would do.
cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
echo 0123456789abcdef0123456789abcdef >"$root/etc/machine-id"
ln -sfn /run "$root/var/run"
ln -s /dev/null "$root/etc/systemd/system/getty.target"
install -D "$(command -v busybox)" "$root/bin/busybox"
install "$scripts/guest-shell.sh" "$root/bin/"
mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
printf '[Service]\nExecStart=/bin/guest-shell.sh bash\n' >"$root/etc/systemd/system/shell.service"
ln -s ../shell.service "$root/etc/systemd/system/multi-user.target.wants/"
