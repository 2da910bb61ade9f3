#!/bin/sh
# container.sh prepare: sets rootless podman up for the lab's user, with the image `lab`: busybox, and links into /usr.
# container.sh FLAG... lab CMD...: `podman run`, with the host's programs.
set -eu
if [ "$1" != prepare ]; then
    # A podman from elsewhere may be too new for the system's runtime.
    runc=$(dirname "${PODMAN:-/}")/runc
    [ ! -x "$runc" ] || set -- --runtime "$runc" --cgroups=enabled "$@"
    exec "${PODMAN:-podman}" run --rm -i --pull=never --log-driver=none -v /usr:/usr:ro -v /run/lab/bin:/run/lab/bin:ro \
        -v /etc/alternatives:/etc/alternatives:ro -e "PATH=$PATH" "$@"
fi
mkdir -p ~/.config/containers ~/image/etc ~/image/usr/bin ~/image/tmp
printf '[storage]\ndriver = "vfs"\n' >~/.config/containers/storage.conf
cat >~/.config/containers/containers.conf <<END
[containers]
cgroups = "disabled"
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
image_copy_tmp_dir = "/tmp"
lock_type = "file"
helper_binaries_dir = ["$HOME/.local/bin", "/usr/lib/podman", "/usr/libexec/podman"]
[network]
network_backend = "netavark"
network_config_dir = "$HOME/networks"
END
cp "$(command -v busybox)" ~/image/usr/bin/
busybox --list | grep -vx busybox | while read -r name; do ln -s busybox ~/image/usr/bin/"$name"; done
for name in bin lib lib64 sbin; do ln -s "usr/$name" ~/image/"$name"; done
tar -C ~/image -c . | "${PODMAN:-podman}" import -q - lab >/dev/null
