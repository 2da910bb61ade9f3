//! More vocabulary: namespaces and machines, and the helpers that connect them.

use crate::scene::{Peer, Scene, eventually};

/// As podman 5 runs pasta for a container without published ports.
pub const PODMAN_5: &str = "--config-net --dns-forward 169.254.1.1 -t none -u none -T none -U none --no-map-gw --quiet --map-guest-addr 169.254.1.2";

impl Scene {
    /// A peer that is root of a namespace with no network, and its pid.
    #[track_caller]
    pub fn namespace(&self) -> (Peer, u32) {
        let mut peer = self.host("exec unshare -rnm peer.py").peer();
        let pid = peer.number("pid");
        (peer, pid)
    }

    /// Starts a helper that stays in the foreground, and waits until it has written to descriptor 3. Returns its pid too.
    #[track_caller]
    pub fn helper(&self, line: &str) -> (Peer, u32) {
        let mut helper = self.host(&format!("echo $$; exec {line} 3> >(read -rn1 && echo ready)")).start();
        let pid = helper.answer().parse().expect("a pid");
        helper.ends_with("ready");
        (helper, pid)
    }

    /// A peer in a namespace, behind `weir pasta` with these flags. The helper's pid is in `./pid`.
    #[track_caller]
    pub fn behind_pasta(&self, flags: &str) -> Peer {
        let (guest, pid) = self.namespace();
        self.host(&format!("weir pasta --pid pid {flags} {pid}")).prints("");
        guest
    }

    /// A peer in a namespace, behind `weir slirp4netns` with these flags, and that helper.
    #[track_caller]
    pub fn behind_slirp(&self, flags: &str) -> (Peer, Peer) {
        let (guest, pid) = self.namespace();
        (guest, self.helper(&format!("weir slirp4netns -r 3 {flags} {pid} tap0")).0)
    }

    /// Whether there can be synthetic machines.
    #[must_use]
    pub fn has_machines(&self) -> bool {
        self.lab.install_guests().unwrap();
        let can = self.host("test -w /dev/net/tun").outcome().status.success();
        if !can {
            netweir_lab::skip("to open /dev/net/tun");
        }
        can
    }

    /// A peer in a synthetic machine that has come online through `./vm.sock`.
    #[track_caller]
    pub fn machine(&self, dialect: &str) -> Peer {
        let mut machine = self.host(&format!("exec synthetic {dialect} vm.sock online.sh eth0 peer.py")).peer();
        machine.soon_answers("sh ip -6 route show default | wc -l", "1");
        machine
    }

    /// `weir vm` with these flags, on `./vm.sock`.
    #[track_caller]
    pub fn vm(&self, dialect: &str, flags: &str) -> Peer {
        self.helper(&format!("weir vm --ready-fd 3 {flags} --{dialect} vm.sock")).0
    }

    #[track_caller]
    pub fn await_no_weir(&self) {
        eventually("all of weir's processes have ended", || {
            self.host("ps -eo stat=,comm= | grep -c '^[^Z]* .*weir' || true").run() == "0"
        });
    }
}

impl Peer {
    /// Requires that streams, and datagrams of every size, pass both ways between this guest and far.
    #[track_caller]
    pub fn reaches_far(&mut self, scene: &Scene) {
        let mut server = scene.server_for(self);
        self.pours_into(&mut server, 5_000_000);
        server.pours_into(self, 5_000_000);
        server.does("udp $REMOTE 7001");
        server.begins("echo_datagram_sizes");
        self.does("udp $ANY 0");
        self.does("aim $REMOTE 7001");
        self.does("try_datagram_sizes");
        server.ends_with("ok");
        self.answers("connect $REMOTE 7002", "ECONNREFUSED");
        self.does("close");
        server.exits();
    }
}
