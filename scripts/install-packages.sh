#!/usr/bin/env bash
# Installs the Debian packages that are missing for a job, and says which.
# Usage: install-packages.sh build|guest|peers|firmware|kernel|kernel-deb|dpdk|series-guest|servers|operator|deb|manual|lint|fuzz...
set -euo pipefail

die() {
    echo "install-packages: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

installed_version() {
    dpkg-query -W -f '${db:Status-Status} ${Version}' "$1" 2>/dev/null | sed -n 's/^installed //p' || true
}

# Debian 12 has QEMU 10, libvirt 11 and Linux 6.12 as backports, at the mirror that apt already uses.
enable_backports() {
    # shellcheck disable=SC2016 # apt expands these
    local release='$(RELEASE)' uri='$(REPO_URI)' mirror
    [[ -z $(apt-get indextargets --format "$release" 'Release: bookworm-backports') ]] || return 0
    mirror=$(apt-get indextargets --format "$uri" 'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
    [[ -n $mirror ]] || die "apt has no Debian mirror"
    echo "Adding bookworm-backports in /etc/apt/sources.list.d/bookworm-backports.list"
    echo "deb $mirror bookworm-backports main" |
        as_root tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null
    as_root apt-get update -qq
}

codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
case $codename in
bookworm) dpdk_abi=23 qemu_source=(-t bookworm-backports) ;;
trixie) dpdk_abi=25 qemu_source=() ;;
*) die "this is for Debian 12 and 13; elsewhere, install what $0 lists and pass INSTALL=: to make" ;;
esac

wanted=() wanted_qemu=()
for job in "$@"; do
    case $job in
    # libublk makes its bindings with libclang.
    build) wanted+=(gcc libc6-dev libclang-dev) ;;
    guest)
        wanted+=(busybox-static cpio cryptsetup-bin e2fsprogs ethtool fio iproute2 sqlite3 xz-utils)
        wanted_qemu+=(qemu-system-x86)
        ;;
    peers)
        wanted+=(dpdk-dev librte-net-{tap,vhost,virtio}"$dpdk_abi" mount socat xfsprogs)
        wanted_qemu+=(qemu-utils)
        ;;
    firmware) wanted+=(mtools ovmf syslinux systemd-boot-efi) ;;
    kernel) wanted+=(bc bison flex gcc libc6-dev libelf-dev libssl-dev make patch perl rsync xz-utils) ;;
    kernel-deb) wanted+=(debhelper kmod) ;;
    dpdk) wanted+=(gcc libdpdk-dev libssl-dev make pkgconf xz-utils) ;;
    series-guest) wanted+=(curl dmsetup nftables wireguard-tools) ;;
    servers) wanted+=(openssl redis-tools) ;;
    lint) wanted+=(g++ shellcheck) ;;
    operator)
        wanted+=(apparmor dnsmasq-base libxml2-utils nftables tcpdump tmux)
        wanted_qemu+=(libvirt-clients libvirt-daemon{,-driver-qemu,-log})
        ;;
    deb) wanted+=(binutils dpkg-dev) ;;
    manual) wanted+=(groff-base) ;;
    fuzz) wanted+=(g++) ;;
    *) die "unknown job '$job'" ;;
    esac
done

if [[ $codename == bookworm && " $* " == *" kernel "* ]] && ! apt-cache show linux-source-6.12 &>/dev/null; then
    as_root apt-get update -qq
    enable_backports
fi

missing=() missing_qemu=()
for package in "${wanted[@]}"; do
    [[ -n $(installed_version "$package") ]] || missing+=("$package")
done
for package in "${wanted_qemu[@]}"; do
    # QEMU 10 has an epoch, and libvirt 10 none.
    version=$(installed_version "$package")
    dpkg --compare-versions "${version#*:}" ge 10 || missing_qemu+=("$package")
done
((${#missing[@]} + ${#missing_qemu[@]})) || exit 0

((EUID == 0)) || command -v sudo >/dev/null || die "run this as root, or install sudo"
echo "Installing: ${missing[*]} ${missing_qemu[*]}"
install=(env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends)
as_root apt-get update -qq
if ((${#missing[@]})); then
    as_root "${install[@]}" "${missing[@]}"
fi
if ((${#missing_qemu[@]})); then
    [[ $codename != bookworm ]] || enable_backports
    as_root "${install[@]}" "${qemu_source[@]}" "${missing_qemu[@]}"
fi
