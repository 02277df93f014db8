#!/usr/bin/env bash
# Unpacks Debian's source of the installed DPDK. The machine's own list of package sources stays as it is.
# Usage: download-dpdk.sh DIRECTORY
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial"
# shellcheck disable=SC2016 # apt and dpkg expand these
entry='deb-src $(REPO_URI) $(RELEASE) main' version='${source:Version}'
apt-get indextargets --format "$entry" 'Origin: Debian' | sort -u >"$work/sources.list"
apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$work"
    -o Dir::State::Lists="$work/lists" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
(cd "$work" && "${apt[@]}" source --download-only "dpdk=$(dpkg-query -W -f "$version" libdpdk-dev)")
mkdir "$work/source"
tar -x --file "$work"/dpdk_*.orig.tar.xz --strip-components=1 --directory="$work/source"
mkdir -p "$(dirname "$1")"
mv "$work/source" "$1"
