#!/usr/bin/env bash
# Makes an initramfs with Debian's testpmd, two of DPDK's examples as they come, and our driver.
# Usage: build-dpdk-guest.sh OUTPUT_DIRECTORY DPDK_SOURCE PROGRAM...
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for example in l3fwd ipsec-secgw; do
    make --silent --jobs="$(nproc)" --directory="$2/examples/$example" shared
    cp "$2/examples/$example/build/$example" "$work/"
done
for driver in mempool_ring net_tap crypto_openssl; do
    install "$(gcc -print-file-name="librte_$driver.so")" "$work/"
done
# Its OpenSSL driver does not work without this.
install "$(pkg-config --variable=modulesdir libcrypto)/legacy.so" "$work/"
"$(dirname "$0")/build-guest.sh" "$1" "${@:3}" dpdk-testpmd ip "$work"/*
