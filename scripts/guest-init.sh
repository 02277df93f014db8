#!/bin/busybox sh
# shellcheck shell=sh
# The test guest's init. It runs each line that arrives on the second serial port, and answers there.

/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t tracefs trace /sys/kernel/tracing
echo 'hist:keys=dev_name:vals=size' >/sys/kernel/tracing/events/swiotlb/swiotlb_bounced/trigger
for module in /modules/*.ko; do
    insmod "$module"
done

exec 3<>/dev/ttyS1
stty raw -echo <&3
echo '@done 0' >&3
while read -r command <&3; do
    sh -e -o pipefail -c "$command" </dev/null >&3 2>&1
    printf '\n@done %s\n' $? >&3
done
