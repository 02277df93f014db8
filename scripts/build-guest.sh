#!/usr/bin/env bash
# Makes the guest that the tests and the demo boot: Debian's stock Linux 6.12, and an initramfs with
# busybox, fio and disk tools. Each EXTRA is a program for /sbin, or a directory of modules named for
# their kernel.
# Usage: build-guest.sh OUTPUT_DIRECTORY [EXTRA]...
set -euo pipefail

PATH=$PATH:/usr/sbin:/sbin
scripts=$(realpath "$(dirname "$0")")
mkdir -p "$1"
output=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

add_program() {
    local program
    program=$(command -v "$1")
    cp "$program" "$root/sbin/"
    ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory="$root"
}

(cd "$work" && "$scripts/download-package.sh" 'linux-image-6\.12\..*-cloud-amd64-unsigned')
dpkg-deb --extract "$work"/*.deb "$work/kernel"
stock=$(echo "$work"/kernel/boot/vmlinuz-*)

echo "Building the guest's initramfs"
modules=$root/lib/modules/${stock##*/vmlinuz-}
mkdir -p "$root"/{bin,dev,proc,run,sbin,sys,tmp} "$modules"
install -m 755 "$scripts/guest-init.sh" "$root/init"
cp "$(command -v busybox)" "$scripts/guest-shell.sh" "$root/bin/"
for module in virtio_blk virtio_net net_failover failover \
    dm-crypt dm-mod aesni-intel crypto_simd cryptd gf128mul algif_skcipher af_alg \
    ublk_drv algif_aead dm-integrity dm-bufio async_xor async_tx xor \
    kvm kvm-amd kvm-intel irqbypass tun bridge stp llc loop veth 8021q garp mrp; do
    xz --decompress --stdout "$(find "$work/kernel" -name "$module.ko.xz")" >"$modules/$module.ko"
done
for extra in fio cryptsetup mke2fs e2fsck sqlite3 "$@"; do
    if [[ -d $extra ]]; then cp --recursive "$extra" "$root/lib/modules/"; else add_program "$extra"; fi
done
for release in "$root"/lib/modules/*; do
    busybox depmod -b "$root" "${release##*/}"
done

cp "$stock" "$output/vmlinuz"
# Not compressed, because an emulated CPU is slow to unpack.
(cd "$root" && find . | cpio --create --format=newc --owner=0:0 --quiet) >"$work/initramfs"
mv "$work/initramfs" "$output/initramfs"
