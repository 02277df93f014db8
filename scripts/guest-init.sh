#!/bin/busybox sh
# shellcheck shell=sh
# The test guest's init. It runs each line that arrives on the second serial port, or on the one
# that the kernel parameter channel= names, and answers there.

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

exec 3<>"/dev/${channel:-ttyS1}"
stty raw -echo <&3
echo '@done 0' >&3
# In a subshell: process 1 is signalled when an orphan ends, and that would cut a line in two.
(while read -r command <&3; do
    sh -e -o pipefail -c "$command" </dev/null >&3 2>&1
    printf '\n@done %s\n' $? >&3
done)
exit 1
