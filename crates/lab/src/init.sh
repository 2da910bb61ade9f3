# shellcheck shell=sh
# Process 1 of a lab. Builds both hosts, prints "ready", then reaps orphans
# until its standard input closes, which ends every process in the lab.
#
# $1: "root" if the lab has the machine's own user ids, else "mapped".
# $2: "direct", or "delayed" to lead the link through the namespace `wire`.
set -eu
exec 2>&1
ids=$1 link=$2

mount -t tmpfs -o mode=755 lab /run
mount -t tmpfs -o mode=1777 lab /tmp
# Shows the lab's interfaces. Containers that mask parts of /sys refuse it.
mount -t sysfs lab /sys 2>/dev/null || true
mkdir -p /run/lab/bin /run/lab/etc /run/netns /run/user/0 /run/user/1000 /tmp/home
chmod 700 /run/user/0 /run/user/1000

# A directory of its own, since tests rename and unlink resolv.conf.
for name in alternatives containers ld.so.cache localtime login.defs mtab \
    os-release protocols services terminfo; do
    if [ -e "/etc/$name" ]; then cp -RP "/etc/$name" /run/lab/etc/; fi
done
mount --bind /run/lab/etc /etc
echo 'nameserver 192.0.2.2' >/etc/resolv.conf
printf '%s\n' '127.0.0.1 localhost host' '::1 localhost' >/etc/hosts
printf '%s\n' 'passwd: files' 'group: files' 'hosts: files dns' >/etc/nsswitch.conf
printf '%s\n' 'root:x:0:0::/tmp/home:/bin/sh' 'user:x:1000:1000::/tmp/home:/bin/sh' \
    'nobody:x:65534:65534::/nonexistent:/bin/false' >/etc/passwd
printf '%s\n' 'root:x:0:' 'user:x:1000:' 'nogroup:x:65534:' >/etc/group
echo user:100000:65536 | tee /etc/subuid >/etc/subgid
echo host >/proc/sys/kernel/hostname 2>/dev/null || hostname host

if [ "$ids" = root ]; then
    chown 1000:1000 /run/user/1000 /tmp/home
    if [ -d /dev/net ]; then
        mount -t tmpfs -o mode=755 lab /dev/net
        mknod -m 666 /dev/net/tun c 10 200
    fi
    if [ -e /dev/fuse ]; then
        mknod -m 666 /run/lab/fuse c 10 229
        mount --bind /run/lab/fuse /dev/fuse
    fi
    echo '0 2147483647' >/proc/sys/net/ipv4/ping_group_range
else
    echo '0 0' >/proc/sys/net/ipv4/ping_group_range
    # One namespace for all the user's commands, as a server and its guests need.
    touch /run/lab/user
    unshare --map-user=1000 --map-group=1000 sleep 60 &
    until [ "$(cat "/proc/$!/comm")" = sleep ]; do sleep 0.01; done
    mount --bind "/proc/$!/ns/user" /run/lab/user
    kill $!
fi

inside() {
    namespace=$1
    shift
    nsenter "--net=/run/netns/$namespace" "$@"
}
add_host() {
    touch "/run/netns/$1"
    unshare "--net=/run/netns/$1" sh -ec "$2"
}

# Reno, because a namespace inherits the machine's choice and BBR paces a veth
# to a third of its speed.
settings='cd /proc/sys/net
echo reno >ipv4/tcp_congestion_control
echo 0 >ipv6/conf/all/accept_dad
echo 0 >ipv6/conf/default/accept_dad
echo 0 >ipv4/conf/all/rp_filter
echo 0 >ipv4/conf/default/rp_filter
echo 0 >ipv4/ip_forward
echo 0 >ipv4/icmp_ratemask
echo 0 >ipv6/icmp/ratelimit'
if [ "$link" = delayed ]; then
    # The default buffers hold one connection to 600 Mbit/s at 50 ms.
    settings="$settings
echo 4096 16384 33554432 >ipv4/tcp_wmem
echo 4096 131072 33554432 >ipv4/tcp_rmem"
fi
sh -ec "$settings"
add_host far "$settings
echo 0 >ipv4/ip_unprivileged_port_start
echo 1 >ipv6/ip_nonlocal_bind"

# The ends of a veth get different indexes: otherwise the kernel may take a
# second to notice the carrier.
if [ "$link" = direct ]; then
    ip link add eth0 index 2 type veth peer name eth0 index 3 netns far
else
    add_host wire 'echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6'
    ip link add eth0 index 2 type veth peer name to-host index 4 netns wire
    inside far ip link add eth0 index 3 type veth peer name to-far index 5 netns wire
    inside wire ip link set to-host up
    inside wire ip link set to-far up
fi

ip -batch - <<END
link set lo up
link set eth0 up
address add 192.0.2.1/24 dev eth0
address add 2001:db8:1::1/64 dev eth0 nodad
route add default via 192.0.2.2
route add ::/0 via 2001:db8:1::2
END
inside far ip -batch - <<END
link set lo up
link set eth0 up
address add 192.0.2.2/24 dev eth0
address add 2001:db8:1::2/64 dev eth0 nodad
route add local 198.51.100.0/24 dev lo
route add local 2001:db8:2::/64 dev lo
route add default via 192.0.2.1
route add ::/0 via 2001:db8:1::1
END
until ip link show eth0 | grep -q 'state UP' &&
    inside far ip link show eth0 | grep -q 'state UP'; do
    sleep 0.01
done

echo ready
# The shell reaps every orphan while it waits for this child.
cat >/dev/null
exit 0
