#!/usr/bin/env bash
# Links the DPDK driver, for the DPDK that pkg-config finds.
# Usage: build.sh DPDK_SOURCE RUST_ARCHIVE OUTPUT
set -euo pipefail

version=$(pkg-config --modversion libdpdk)
[[ $(<"$1/VERSION") == "$version" ]] || {
    echo "build.sh: $1 is not the source of DPDK $version" >&2
    exit 1
}

# Distributions leave out the headers for drivers, whose interface may change with each release.
read -r -a flags < <(pkg-config --cflags libdpdk)
for directory in lib/ethdev lib/eal/include drivers/bus/vdev; do
    flags+=(-idirafter "$1/$directory")
done
read -r -a libraries < <(pkg-config --libs libdpdk)
gcc -shared -fPIC -O3 -flto -Wall -Wextra -Werror -fvisibility=hidden -DALLOW_INTERNAL_API -DALLOW_EXPERIMENTAL_API \
    "${flags[@]/#-I/-isystem}" -o "$3" "$(dirname "$0")"/*.c "$2" \
    -Wl,--no-undefined,--gc-sections,--exclude-libs,ALL "${libraries[@]}" -lrte_bus_vdev
