#!/bin/sh
# online.sh INTERFACE [CMD...]: asks for an address by DHCP, then becomes CMD. udhcpc calls it with the lease.
# shellcheck disable=SC2154 # udhcpc sets the lease's variables.
set -e
case $1 in
deconfig | leasefail | nak) ;;
bound)
    ip link set "$interface" mtu "${mtu:-1500}" || true
    ip address add "$ip/$mask" dev "$interface"
    ip route add default via "$router" dev "$interface" onlink
    file=$(mktemp)
    for server in $dns; do echo "nameserver $server"; done >"$file"
    mount --bind "$file" /etc/resolv.conf
    ;;
*)
    ip link set lo up
    ip link set "$1" up
    said=$(busybox udhcpc -qnf -t 20 -T 1 -O mtu -i "$1" -s "$0" 2>&1) || { echo "$said" >&2 && exit 1; }
    shift
    exec "$@"
    ;;
esac
