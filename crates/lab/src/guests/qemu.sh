#!/bin/sh
# qemu.sh stream|vhost-user SOCKET: boots the kernel that is in /run/lab/bin under emulation, into busybox. Once
# online, the machine prints "ready", then runs each line of our input and prints its output as one line.
set -eu
bin=/run/lab/bin root=$(mktemp -d)
case $1 in
stream) network="-netdev stream,id=n,server=off,addr.type=unix,addr.path=$2" ;;
vhost-user) network="-object memory-backend-memfd,id=m,share=on,size=192M -machine memory-backend=m
    -chardev socket,id=c,path=$2 -netdev vhost-user,id=n,chardev=c" ;;
esac
mkdir "$root/bin" "$root/dev" "$root/etc" "$root/proc" "$root/tmp"
cp "$(command -v busybox)" "$bin/online.sh" "$root/bin"
cp "$bin"/*.ko "$root"
touch "$root/etc/resolv.conf"
cat >"$root/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
stty raw -echo
for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover virtio_net; do
    insmod "/$module.ko"
done
/bin/online.sh eth0 echo ready
while read -r line; do echo $(eval "$line" 2>&1 </dev/null); done
END
chmod +x "$root/init"
(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$root.cpio"
until [ -S "$2" ]; do sleep 0.01; done
# Under emulation, QEMU 7.2 crashes if a vhost-user device has MSI-X vectors.
# shellcheck disable=SC2086 # It is a list of words.
exec qemu-system-x86_64 -nodefaults -display none -serial stdio -m 192M -kernel "$bin"/vmlinuz-* -initrd "$root.cpio" \
    -append 'console=ttyS0 quiet loglevel=0 mitigations=off' $network -device virtio-net-pci,netdev=n,romfile=,vectors=0
