#!/bin/busybox sh
# shellcheck shell=sh
# Runs each line that arrives on the second serial port, or on the one that the kernel parameter
# channel= names, and answers there.
# Usage: guest-shell.sh SHELL

exec 3<>"/dev/${channel:-ttyS1}"
stty raw -echo <&3
echo '@done 0' >&3
while read -r command <&3; do
    "$1" -e -o pipefail -c "$command" </dev/null >&3 2>&1
    printf '\n@done %s\n' $? >&3
done
