#!/bin/sh
# Become systemd, as process 1 of fresh namespaces, in a root that can change nothing outside.
# Arguments: a directory to copy in as /, an empty directory, then SOURCE:TARGET pairs to bind read-only.
set -eu
seed=$1 root=$2
shift 2
mount -t tmpfs -o mode=755 root "$root"
cp -a "$seed/." "$root"
cd "$root"
chmod 755 .
mkdir -p dev/shm proc sys run tmp var/tmp root home old
chmod 1777 tmp var/tmp
for pair in /usr:/usr /etc/alternatives:/etc/alternatives "$@"; do
    mkdir -p ".${pair#*:}"
    mount --bind -o ro "${pair%%:*}" ".${pair#*:}"
done
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
mount -t tmpfs -o mode=755 dev dev
for name in null zero full random urandom tty; do
    touch "dev/$name"
    mount --bind "/dev/$name" "dev/$name"
done
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
pivot_root . old
umount -l /old
ldconfig -X /opt/python/*/lib
exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-sys_rawio \
    env -i container=test SYSTEMD_UNIT_PATH=/units SYSTEMD_GENERATOR_PATH=/none \
    /lib/systemd/systemd --system --unit=idle.target
