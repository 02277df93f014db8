# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The patched kernel tree that the scripts beside this one share, and how to run make in it.
# It is Debian's Linux 6.12, or the unpatched tree that LINUX_TREE names, which is only read.

export LC_ALL=C
unset MAKEFLAGS MAKELEVEL
umask 022

# Debian offers only its latest release. So the cache keeps the first source that it gets for this
# number, and an update at Debian rebuilds nothing until the number is raised.
pinned=6.12.122

here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/linux
package=$cache/source-$pinned.deb

die() {
    echo "${0##*/}: $*" >&2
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
    cat - "$here/tree.sh" "$@" <<<"$origin" | sha256sum | cut -c 1-16
}

update_pristine() {
    [[ ! -e $pristine/.origin || $(<"$pristine/.origin") != "$origin" ]] || return 0
    echo "Unpacking Linux $series"
    rm -rf "$pristine"
    mkdir -p "$pristine"
    if [[ -n ${LINUX_TREE:-} ]]; then
        tar -c --directory="$LINUX_TREE" --exclude=./.git . | tar -x --directory="$pristine"
    else
        dpkg-deb --fsys-tarfile "$package" | tar -xO ./usr/src/linux-source-6.12.tar.xz |
            xz --decompress --threads=0 | tar -x --strip-components=1 --directory="$pristine"
    fi
    echo "$origin" >"$pristine/.origin"
}

# Makes $source the kernel with just the given patches.
update_source() {
    local wanted patch fresh=$work/fresh
    wanted=$(key "$@")
    [[ ! -e $source/.key || $(<"$source/.key") != "$wanted" ]] || return 0
    update_pristine
    rm -rf "$fresh" "$source/.key"
    # patch replaces a file, and never writes through its link.
    cp --archive --link "$pristine" "$fresh"
    for patch in "$@"; do
        patch --directory="$fresh" --strip=1 --fuzz=0 --forward --batch --silent --no-backup-if-mismatch <"$patch" ||
            die "${patch##*/} does not apply"
    done
    (cd "$fresh" && sha256sum --check --quiet "$here/patches/$series/reviewed.sha256") ||
        die "this kernel's ciphers are not those that were reviewed; see docs/guest-kernel.md"
    # Only files that differ get a new time, so make redoes only what depends on those.
    rsync --recursive --links --perms --checksum --delete "$fresh/" "$source/"
    rm -rf "$fresh"
    echo "$wanted" >"$source/.key"
}

kbuild() {
    make --directory="$source" --no-print-directory O="$objects" --jobs="$(nproc)" "$@"
}

show_progress() {
    awk '++steps % 200 == 0 { print steps " steps"; fflush() }'
}

# Lays the given files over the config in $objects.
configure() {
    local dropped
    (cd "$objects" && "$source/scripts/kconfig/merge_config.sh" -m .config "$@" >/dev/null)
    kbuild olddefconfig >/dev/null
    # Kconfig drops an option without a word if one that it needs is off.
    dropped=$(awk -F= '/^CONFIG_/ { last[$1] = $0 } END { for (name in last) print last[name] }' "$@" |
        grep -vxFf "$objects/.config") || return 0
    die "the config did not take: $dropped"
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9

if [[ -n ${LINUX_TREE:-} ]]; then
    [[ -e $LINUX_TREE/Kbuild ]] || die "$LINUX_TREE is not the top of a Linux source tree"
    series=$(sed -n -E 's/^(VERSION|PATCHLEVEL) = //p' "$LINUX_TREE/Makefile" | paste -s -d .)
    [[ -d $here/patches/$series ]] ||
        die "the patches were not reviewed for Linux $series, and would be unsafe there; use 6.12 or 6.18"
    origin=$(find "$LINUX_TREE/" -name .git -prune -o -type f -printf '%P %s %T@\n' | sort | sha256sum)
else
    series=6.12
    download_source >&2
    origin=$(dpkg-deb --field "$package" Version)
fi
work=$cache/$series
pristine=$work/pristine
source=$work/source
objects=$work/objects
# shellcheck disable=SC2034 # for the scripts that read this one
patches=("$here"/patches/*.patch "$here/patches/$series"/*.patch)

# Nothing of the time, the machine or its paths may enter the image, whose hash is measured at launch.
export SOURCE_DATE_EPOCH=1767225600
KBUILD_BUILD_TIMESTAMP=$(date --utc --rfc-email --date=@$SOURCE_DATE_EPOCH)
export KBUILD_BUILD_TIMESTAMP KBUILD_BUILD_USER=gangway KBUILD_BUILD_HOST=gangway KBUILD_BUILD_VERSION=1
export KCFLAGS=-fdebug-prefix-map=$work=. KAFLAGS=-fdebug-prefix-map=$work=.
