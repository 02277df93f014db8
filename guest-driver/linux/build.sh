#!/usr/bin/env bash
# SPDX-License-Identifier: GPL-2.0
# Builds a test kernel, with the series and cvmsim, and prints the path of the bzImage.
# Its config and its modules lie beside it. Progress goes to standard error.
# Usage: build.sh [built-in|modules|debug|two-reads]    the config, from config/
#        build.sh checkpatch                            checks the patches, and builds nothing
set -euo pipefail
# shellcheck source=guest-driver/linux/tree.sh
. "$(dirname "$0")/tree.sh"

job=${1:-built-in}
patches+=("$here"/test-only/*.patch)
configs=("$here"/config/{guest,built-in,"$job"}.config)

# The drivers keep their new names, so the pool still trusts them.
undo_trusted_read() {
    rm "$source/.key"
    cp "$pristine"/arch/x86/crypto/aes-gcm-*.S "$source/arch/x86/crypto/"
}

build() {
    local modules
    echo "Building the $job kernel in $objects; from nothing, that takes about 15 minutes on two cores"
    kbuild tinyconfig >/dev/null
    configure "${configs[@]}"
    kbuild bzImage modules | show_progress
    modules=$1.new/modules/$(<"$objects/include/config/kernel.release")
    rm -rf "$1.new"
    mkdir -p "$modules"
    (cd "$objects" && sed 's/\.o$/.ko/' modules.order | xargs --no-run-if-empty cp --target-directory="$modules")
    cp "$objects/arch/x86/boot/bzImage" "$1.new/"
    cp "$objects/.config" "$1.new/config"
    mv "$1.new" "$1"
}

if [[ $job == checkpatch ]]; then
    update_source "${patches[@]}" >&2
    cd "$source"
    exec scripts/checkpatch.pl --quiet "${patches[@]}"
fi

[[ -e ${configs[2]} ]] || die "there is no config/$job.config"
kernel=$work/$job-$(key "$0" "${patches[@]}" "${configs[@]}")
if [[ ! -e $kernel ]]; then
    update_source "${patches[@]}" >&2
    [[ $job != two-reads ]] || undo_trusted_read
    build "$kernel" >&2
fi
echo "$kernel/bzImage"
