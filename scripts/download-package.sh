#!/usr/bin/env bash
# Downloads a Debian package into the current directory: the highest name that matches a pattern.
# Usage: download-package.sh REGEX
set -euo pipefail

download() {
    local package
    package=$(apt-cache pkgnames | grep -x -e "$1" | sort -V | tail -n 1) || return
    echo "Downloading $package"
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package"
}

# The package lists may be missing, or name a version that the mirror has dropped.
if ! download "$1"; then
    if ((EUID == 0)); then apt-get update -qq; else sudo apt-get update -qq; fi
    download "$1" || {
        echo "download-package: apt offers no $1" >&2
        exit 1
    }
fi
