#!/bin/sh
# uml.sh vhost-user|bess|tap SOCKET|DEVICE CMD...: runs CMD in User-Mode Linux, on the lab's own files, with our
# standard input and output as its console. With tap, the machine is 203.0.113.2 behind 203.0.113.1.
set -eu
interface=vec0 join=online.sh
case $1 in
vhost-user) device="virtio_uml.device=$2:1" interface=eth0 ;;
bess) device="vec0:transport=bess,dst=$2,depth=128,gro=1" ;;
tap) device="vec0:transport=tap,ifname=$2,depth=128,gro=1" join=fixed ;;
esac
until [ "$1" = tap ] || [ -S "$2" ]; do sleep 0.01; done
shift 2
init=$(mktemp)
cat >"$init" <<END
#!/bin/sh
export PATH=$PATH HOME=$HOME XDG_RUNTIME_DIR=/run/user
mount -t proc proc /proc
mount -t tmpfs run /run/user
stty raw -echo
cd $PWD
mkdir /run/user/lib && ln -s /usr/lib/uml/modules /run/user/lib/ && modprobe -d /run/user -a ipv6 virtio_net
fixed() {
    ip link set \$1 up && ip address add 203.0.113.2/24 dev \$1 && ip route add default via 203.0.113.1 && shift && "\$@"
}
$join $interface $*
busybox poweroff -f
END
chmod +x "$init"
TMPDIR=/tmp exec linux.uml mem=256M root=/dev/root rootfstype=hostfs rw "init=$init" quiet loglevel=0 con=null ssl=null \
    con0=fd:3,fd:4 "$device" 3<&0 4>&1 </dev/null >/dev/null
