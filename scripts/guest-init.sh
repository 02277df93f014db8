#!/bin/busybox sh
# shellcheck shell=sh
# The test guest's init.

/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t tracefs trace /sys/kernel/tracing
echo 'hist:keys=dev_name:vals=size' >/sys/kernel/tracing/events/swiotlb/swiotlb_bounced/trigger
ln -s /bin/busybox /sbin/modprobe
# A kernel may have either built in.
modprobe -a virtio_blk virtio_net 2>/dev/null
# There is no udev for cryptsetup to wait for.
export DM_DISABLE_UDEV=1

if [ -n "${system:-}" ]; then
    mkdir /new
    mount "$system" /new
    exec switch_root /new /lib/systemd/systemd --unit=multi-user.target
elif [ -d /system ]; then
    modprobe -a tun loop veth ublk_drv
    # As udev would.
    chmod 666 /dev/net/tun
    ip link set lo up
    mkdir /new
    mount -t tmpfs -o mode=755 root /new
    cp -a /system/. /new
    exec switch_root /new /lib/systemd/systemd --unit=multi-user.target
fi
# Not in this process, which is signalled when an orphan ends. That would cut a line in two.
/bin/guest-shell.sh sh
exit 1
