#!/usr/bin/env bash
# SPDX-License-Identifier: GPL-2.0
# Builds a kernel package for tenants, with the series and the pool on. The same source, config and
# build tools give the same bytes.
# Usage: build-deb.sh OUTPUT [CONFIG]    CONFIG is a tenant's own, in place of config/guest.config
set -euo pipefail
# shellcheck source=guest-driver/linux/tree.sh
. "$(dirname "$0")/tree.sh"

output=$1 own=${2:-}
[[ -z $own || -r $own ]] || die "cannot read the config $own"

option() {
    "$source/scripts/config" --file "$objects/.config" "$@"
}

# A build draws these at random, and puts them in the image.
drop_random_inputs() {
    [[ $(option --state RANDSTRUCT) != y && $(option --state GCC_PLUGIN_LATENT_ENTROPY) != y ]] ||
        die "RANDSTRUCT and GCC_PLUGIN_LATENT_ENTROPY make each build different; turn them off"
    [[ $(option --state MODULE_SIG_KEY) == certs/signing_key.pem ]] || return 0
    [[ $(option --state MODULE_SIG_FORCE) != y ]] ||
        die "MODULE_SIG_FORCE needs MODULE_SIG_KEY to name a key of yours, or each build is different"
    echo "The modules stay unsigned, as MODULE_SIG_KEY names no key of yours"
    option --set-str MODULE_SIG_KEY "" --disable MODULE_SIG_ALL
}

take_own_config() {
    mkdir -p "$objects"
    # Kconfig would take a byte order mark or a carriage return for part of a line.
    sed -e '1s/^\xef\xbb\xbf//' -e 's/\r$//' "$own" >"$objects/.config"
    grep -q -x CONFIG_64BIT=y "$objects/.config" || die "$own is not the whole config of a 64-bit kernel"
    configure "$here/config/package.config"
    drop_random_inputs
}

update_source "${patches[@]}"
if [[ -n $own ]]; then
    take_own_config
else
    kbuild tinyconfig >/dev/null
    configure "$here"/config/{guest,package}.config
fi

echo "Building the package in $objects; from nothing, the shipped config takes about 15 minutes on two cores"
kbuild olddefconfig bzImage | show_progress
ours=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../../Cargo.toml")
# shellcheck disable=SC2016 # make expands it
KDEB_PKGVERSION=$(kbuild --silent kernelversion)+gangway$ours-1 KDEB_CHANGELOG_DIST=unstable \
    DEBFULLNAME=gangway DEBEMAIL=gangway@localhost \
    kbuild run-command KBUILD_RUN_COMMAND='$(srctree)/scripts/package/mkdebian'
sed -i "s/>  .*/>  $KBUILD_BUILD_TIMESTAMP/" "$objects/debian/changelog"
rm -f "$work"/*.deb
DEB_BUILD_OPTIONS="terse parallel=$(nproc)" make --directory="$objects" --file=debian/rules binary-image | show_progress
mv "$work"/*.deb "$output"
echo "Made $output. The image that a launch measures:"
sha256sum <"$objects/arch/x86/boot/bzImage" | sed "s|-|/boot/vmlinuz-$(<"$objects/include/config/kernel.release")|"
