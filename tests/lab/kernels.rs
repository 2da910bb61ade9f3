//! Real kernels as machines: Debian's under QEMU's emulation, and User-Mode Linux.

use crate::scene::{Peer, Scene, eventually, in_both_families};
use std::path::Path;
use std::process::Command;

/// False, and says so, on another kind of processor.
fn is_x86() -> bool {
    if !cfg!(target_arch = "x86_64") {
        netweir_lab::skip("an x86-64 machine");
    }
    cfg!(target_arch = "x86_64")
}

fn boot(scene: &Scene, dialect: &str) -> Peer {
    let mut find = Command::new("find");
    find.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("target/unpacked"));
    find.args(["-name", "vmlinuz-*", "-o", "-name", "virtio*.ko", "-o", "-name", "*failover.ko"]);
    let files = String::from_utf8(find.output().unwrap().stdout).unwrap();
    assert!(files.contains("vmlinuz"), "there is no kernel in target/unpacked; scripts/test puts Debian's there");
    scene.lab.install(files.lines()).unwrap();
    scene.lab.install_guests().unwrap();
    let mut machine = scene.host(&format!("exec qemu.sh {dialect} vm.sock")).start();
    machine.patience *= 3;
    machine.ends_with("ready");
    machine
}

fn under_qemu(dialect: &str) {
    if !is_x86() {
        return;
    }
    let scene = Scene::new();
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    let sum = scene.far("head -c 8000000 /dev/urandom >file; md5sum <file").run();
    let sum = sum.replace("  ", " ");
    let (_site, _vm) = (scene.far("echo ready; exec busybox httpd -f -p 7001").peer(), scene.vm(dialect, "-p 8080:80"));
    let mut machine = boot(&scene, dialect);
    machine.answers("wget -qO /tmp/file site.test:7001/file; md5sum </tmp/file", &sum);
    machine.soon_answers("wget -qO- 'http://[2001:db8:2::7]:7001/file' | md5sum", &sum);
    machine.ask("httpd -p 80 -h /tmp >/dev/null 2>&1");
    scene.far("curl -sf $HOST:8080/file | cmp - file").run();

    let mut server = scene.far_peer();
    server.does("listen $REMOTE 7000");
    machine.ask("(nc $REMOTE 7000 -e cat >/dev/null 2>&1 &)");
    server.answers("accept", "$HOST");
    scene.havoc().kills("worker");
    server.does("send alive");
    server.answers("recv", "alive");

    machine.answers("reboot -f", "ready");
    machine.answers("wget -qO- site.test:7001/file | md5sum", &sum);
    server.answers("recv", "ECONNRESET");
    assert_eq!(scene.stats()["malformed_frames"], 0);
}

#[test]
fn debians_kernel_works_and_reboots_on_a_stream() {
    under_qemu("stream");
}

#[test]
fn debians_kernel_works_and_reboots_on_vhost_user() {
    under_qemu("vhost-user");
}

#[test]
fn user_mode_linux_works_on_vhost_user_and_on_bess() {
    for dialect in ["vhost-user", "bess"].into_iter().filter(|_| is_x86()) {
        in_both_families(|scene| {
            scene.lab.install_guests().unwrap();
            let _vm = scene.vm(dialect, "");
            let mut machine = scene.host(&format!("exec uml.sh {dialect} vm.sock peer.py")).peer();
            eventually("it has an address to send from", || {
                machine.ask("source_for $REMOTE").starts_with(scene.pick("10.", "fd00"))
            });
            machine.reaches_far(scene);
        });
    }
}
