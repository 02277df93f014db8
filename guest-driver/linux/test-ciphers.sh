#!/usr/bin/env bash
# SPDX-License-Identifier: GPL-2.0
# Single-steps each cipher driver that the pool trusts, against a host that rewrites its buffer.
set -euo pipefail
# shellcheck source=guest-driver/linux/tree.sh
. "$(dirname "$0")/tree.sh"

programs=$(mktemp -d)
trap 'rm -rf "$programs"' EXIT

assemble() {
    gcc -shared -nostdlib -z noexecstack -I"$here/cipher-test" -o "$programs/$2" \
        "$1"/arch/x86/crypto/aes-{gcm-*,xts-avx-x86_64}.S
}

update_source "${patches[@]}" "$here"/test-only/*.patch
update_pristine
assemble "$source" patched.so
assemble "$pristine" stock.so
gcc -O2 -maes -mno-red-zone -Wall -Wextra -Werror -o "$programs/steps" "$here/cipher-test/steps.c"

verdict=$("$programs/steps" "$programs/stock.so" generic-gcm-aesni)
echo "The control, the stock generic-gcm-aesni: $verdict"
[[ $verdict == *twice*destination*ciphertext* ]] || die "the control must fail in all three ways"

tested=0
while read -r driver; do
    verdict=$("$programs/steps" "$programs/patched.so" "$driver")
    [[ $verdict == absent ]] || echo "$driver: $verdict"
    case $verdict in
    safe) tested=$((tested + 1)) ;;
    absent | "not run"*) ;;
    *) die "the pool trusts $driver" ;;
    esac
done < <(sed -n '/^bool shpool_cipher_is_safe/,/^}/s/.*"\(.*\)",/\1/p' "$source/mm/shpool.c")
((tested)) || die "no driver was tested"
