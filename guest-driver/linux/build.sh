#!/usr/bin/env bash
# SPDX-License-Identifier: GPL-2.0
# Builds Debian's Linux 6.12 with the series and cvmsim, and prints the path of the bzImage.
# Its config and its modules lie beside it. Progress goes to standard error.
# Usage: build.sh [built-in|modules|debug|two-reads]    the config, from config/
#        build.sh checkpatch                            checks the patches, and builds nothing
set -euo pipefail
export LC_ALL=C
unset MAKEFLAGS MAKELEVEL

# Debian offers only its latest release. So the cache keeps the first source that it gets for this
# number, and an update at Debian rebuilds nothing until the number is raised.
pinned=6.12.122

job=${1:-built-in}
here=$(realpath "$(dirname "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/linux
package=$cache/source-$pinned.deb
source=$cache/source
objects=$cache/objects
patches=("$here"/patches/*.patch "$here"/test-only/*.patch)
configs=("$here/config/built-in.config" "$here/config/$job.config")

die() {
    echo "build.sh: $*" >&2
    exit 1
}

download_source() {
    local version download=$cache/download
    [[ ! -e $package ]] || return 0
    rm -rf "$download" "$cache"/source-*.deb
    mkdir "$download"
    (cd "$download" && "$here/../../scripts/download-package.sh" 'linux-source-6\.12')
    version=$(dpkg-deb --field "$download"/*.deb Version)
    [[ $version == "$pinned"-* ]] || echo "Debian offers $version in place of $pinned; using that"
    mv "$download"/*.deb "$package"
    rmdir "$download"
}

# Names what comes of the source, this script, and the given files.
key() {
    {
        dpkg-deb --field "$package" Version
        cat "$here/build.sh" "$@"
    } | sha256sum | cut -c 1-16
}

update_source() {
    local wanted patch fresh=$cache/fresh
    wanted=$(key "${patches[@]}")
    [[ ! -e $source/.key || $(<"$source/.key") != "$wanted" ]] || return 0
    rm -rf "$fresh" "$source/.key"
    mkdir -p "$fresh/tree"
    echo "Unpacking and patching"
    dpkg-deb --fsys-tarfile "$package" | tar -xO ./usr/src/linux-source-6.12.tar.xz |
        xz --decompress --threads=0 | tar -x --strip-components=1 --directory="$fresh/tree"
    for patch in "${patches[@]}"; do
        patch --directory="$fresh/tree" --strip=1 --batch --silent --no-backup-if-mismatch <"$patch" ||
            die "${patch##*/} does not apply"
    done
    # Only files that differ get a new time, so make redoes only what depends on those.
    rsync --recursive --links --perms --checksum --delete "$fresh/tree/" "$source/"
    rm -rf "$fresh"
    echo "$wanted" >"$source/.key"
}

kbuild() {
    make --directory="$source" --no-print-directory O="$objects" --jobs="$(nproc)" \
        KBUILD_BUILD_USER=gangway KBUILD_BUILD_HOST=gangway "$@"
}

configure() {
    local dropped
    kbuild tinyconfig >/dev/null
    (cd "$objects" && "$source/scripts/kconfig/merge_config.sh" -m .config "${configs[@]}" >/dev/null)
    kbuild olddefconfig >/dev/null
    # Kconfig drops an option without a word if one that it needs is off.
    dropped=$(awk -F= '/^CONFIG_/ { last[$1] = $0 } END { for (name in last) print last[name] }' "${configs[@]}" |
        grep -vxFf "$objects/.config") || return 0
    die "the config did not take: $dropped"
}

# The drivers keep their new names, so the pool still trusts them.
undo_trusted_read() {
    rm "$source/.key"
    sed '/^diff .*aesni-intel_glue/,$d' "$here"/patches/*-crypto-x86-aes-gcm-*.patch |
        patch --directory="$source" --strip=1 --reverse --force --silent --no-backup-if-mismatch
}

build() {
    local modules
    echo "Building the $job kernel in $objects; from nothing, that takes about 15 minutes on two cores"
    configure
    kbuild bzImage modules | awk '++steps % 200 == 0 { print steps " steps"; fflush() }'
    modules=$1.new/modules/$(<"$objects/include/config/kernel.release")
    rm -rf "$1.new"
    mkdir -p "$modules"
    (cd "$objects" && sed 's/\.o$/.ko/' modules.order | xargs --no-run-if-empty cp --target-directory="$modules")
    cp "$objects/arch/x86/boot/bzImage" "$1.new/"
    cp "$objects/.config" "$1.new/config"
    mv "$1.new" "$1"
}

[[ $job == checkpatch || -e ${configs[1]} ]] || die "there is no config/$job.config"
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
download_source >&2

if [[ $job == checkpatch ]]; then
    update_source >&2
    cd "$source"
    exec scripts/checkpatch.pl --quiet "${patches[@]}"
fi

kernel=$cache/$job-$(key "${patches[@]}" "${configs[@]}")
if [[ ! -e $kernel ]]; then
    update_source >&2
    [[ $job != two-reads ]] || undo_trusted_read >&2
    build "$kernel" >&2
fi
echo "$kernel/bzImage"
