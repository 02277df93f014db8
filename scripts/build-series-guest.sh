#!/usr/bin/env bash
# Gathers what the tests of the kernel patches boot: two patched kernels, the stock one, and an
# initramfs for all three.
# Usage: build-series-guest.sh OUTPUT_DIRECTORY CONFIG PROGRAM...
set -euo pipefail

scripts=$(dirname "$0")
patched=$("$scripts/../guest-driver/linux/build.sh" "$2")
modular=$("$scripts/../guest-driver/linux/build.sh" modules)
"$scripts/build-guest.sh" "$1" "${@:3}" dmsetup ethtool integritysetup ip nft wg "${modular%/*}"/modules/*
cp "$patched" "$1/patched"
cp "$modular" "$1/modular"
