#!/usr/bin/env bash
# Makes the guest that the tests and the demo boot: Debian's stock Linux 6.12, and an initramfs with
# busybox and fio.
# Usage: build-guest.sh OUTPUT_DIRECTORY
set -euo pipefail

init=$(realpath "$(dirname "$0")/guest-init.sh")
mkdir -p "$1"
output=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

newest_kernel() {
    apt-cache pkgnames linux-image-6.12. | grep -e '-cloud-amd64-unsigned$' | sort -V | tail -n 1
}

download_kernel() {
    local package
    package=$(newest_kernel) || return
    echo "Downloading $package"
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package"
}

# The package lists may be missing, or name a kernel that the mirror has dropped.
if ! download_kernel; then
    if ((EUID == 0)); then apt-get update -qq; else sudo apt-get update -qq; fi
    download_kernel || {
        echo "build-guest: apt offers no linux-image-6.12.*-cloud-amd64-unsigned" >&2
        exit 1
    }
fi
dpkg-deb --extract ./*.deb kernel

echo "Building the guest's initramfs"
mkdir -p root/{bin,dev,modules,proc,sys,tmp}
install -m 755 "$init" root/init
cp "$(command -v busybox)" "$(command -v fio)" root/bin/
ldd root/bin/fio | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory=root
order=0
for module in virtio_blk failover net_failover virtio_net; do
    order=$((order + 1))
    xz --decompress --stdout "$(find kernel -name "$module.ko.xz")" >"root/modules/$order-$module.ko"
done

cp kernel/boot/vmlinuz-* "$output/vmlinuz"
# Not compressed, because an emulated CPU is slow to unpack.
(cd root && find . | cpio --create --format=newc --owner=0:0 --quiet) >initramfs
mv initramfs "$output/initramfs"
