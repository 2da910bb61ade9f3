//! More hosts, each with a link of its own to the far one, and an etcd there.

use crate::{Lab, Process};
use std::ffi::OsStr;
use std::io;
use std::process::Command;

/// Where [`Lab::etcd`] listens.
pub const ETCD: &str = "192.0.2.2:2379";

impl Lab {
    /// Adds a host with the address 203.0.113.(4 × `number` + 1).
    pub fn add_host(&self, number: u8) -> io::Result<()> {
        let (own, far) = (4 * number + 1, 4 * number + 2);
        let script = format!(
            "touch /run/netns/host{number}; mkdir -m 700 /run/user/host{number}
             unshare --net=/run/netns/host{number} sh -ec 'echo reno >/proc/sys/net/ipv4/tcp_congestion_control'
             ip link add to-host{number} index 1{number}0 type veth peer name eth0 index 2 netns host{number}
             ip address add 203.0.113.{far}/30 dev to-host{number}; ip link set to-host{number} up
             nsenter --net=/run/netns/host{number} sh -ec 'ip link set lo up; ip link set eth0 up
                 ip address add 203.0.113.{own}/30 dev eth0; ip route add default via 203.0.113.{far}'"
        );
        Process::run(self.far("sh").args(["-ec", &script]))?.succeeded().map(drop)
    }

    /// A command on that host, as root, with a runtime directory of its own.
    pub fn on_host(&self, number: u8, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.root_in(Some(&format!("host{number}")), program);
        command.env("XDG_RUNTIME_DIR", format!("/run/user/host{number}"));
        command
    }

    /// Starts the `etcd` that was installed, on the far host, and gives its pid there once it serves.
    /// Started again, it has what it had.
    pub fn etcd(&self, scheme: &str, flags: &str) -> io::Result<String> {
        let script = format!(
            "etcd --data-dir /tmp/etcd --listen-client-urls {scheme}://{ETCD} --advertise-client-urls {scheme}://{ETCD} \\
                 {flags} >/tmp/etcd.log 2>&1 </dev/null &
             until grep -qi 'serving.* client' /tmp/etcd.log; do kill -0 $! || {{ tail /tmp/etcd.log >&2; exit 1; }}; sleep 0.05; done
             echo $!"
        );
        let _ = std::fs::remove_file(self.path("/tmp/etcd.log"));
        Ok(Process::run(self.far("sh").args(["-ec", &script]))?.succeeded()?.stdout.trim().into())
    }
}
