//! The real podman, buildah and rootlesskit, with `weir` as their slirp4netns.

use crate::scene::{Scene, eventually, in_both_families};

const LINKS: &str = "PATH=~/.local/bin:$PATH;";

/// False if podman cannot run here.
#[must_use]
fn prepare(scene: &Scene) -> bool {
    if !scene.lab.require_real_root("to give the lab's user subordinate ids") {
        return false;
    }
    scene.lab.install_guests().unwrap();
    // crun wants to see cgroups, though it is told to use none.
    scene.root("mount -r -t cgroup2 lab /sys/fs/cgroup").run();
    scene.host("weir links install; container.sh prepare").run();
    true
}

#[test]
fn a_container_has_names_both_ip_versions_ports_and_a_policy() {
    in_both_families(|scene| {
        if !prepare(scene) {
            return;
        }
        let _resolver = scene.far("resolver.py 192.0.2.2 $REMOTE").peer();
        let flags = "--network slirp4netns:port_handler=slirp4netns -p 8080:80";
        let mut guest = scene
            .host(&format!(
                "{LINKS} WEIR_OPTIONS=\"--name box --deny $ELSEWHERE\" exec container.sh {flags} lab peer.py"
            ))
            .peer();
        guest.answers("lookup site.test", "$REMOTE");
        guest.reaches_far(scene);
        let mut far = scene.far_peer();
        far.does("listen $ELSEWHERE 7000");
        guest.answers("connect $ELSEWHERE 7000", "ECONNREFUSED");
        guest.does("listen 0.0.0.0 80");
        far.does("connect 192.0.2.1 8080");
        guest.answers("accept", "192.0.2.2");
        assert_eq!(scene.status()["name"], "box");
        scene.havoc().kills("worker");
        far.talks_with(&mut guest);
        guest.exits();
        scene.await_no_weir();
    });
}

#[test]
fn a_container_is_stopped_and_restarted_on_the_shared_server() {
    let scene = Scene::new();
    if !prepare(&scene) {
        return;
    }
    let podman = |words: &str| scene.host(&format!("{LINKS} WEIR_OPTIONS='--vif /pods' podman {words}"));
    let start = "run -d --name web --stop-timeout 0 --userns keep-id --network slirp4netns:port_handler=slirp4netns -p 8080:8000 lab httpd -f -p 8000 -h /etc";
    assert!(podman(start).outcome().stderr.contains("podman cannot start it"));
    scene.host("weir vif add /pods --rate 100mbit").run();
    let fetch = || scene.far("curl -sf -m 5 $HOST:8080/hosts").outcome().status.success();
    for step in ["start web", "restart web"] {
        podman(step).run();
        eventually("the container serves", fetch);
    }
    assert_eq!(scene.status()["guests"].as_array().unwrap().len(), 1);
    podman("stop web").run();
    eventually("its guest has gone", || scene.status()["guests"].as_array().unwrap().is_empty());
    assert!(!fetch());
}

#[test]
fn a_compose_file_shares_one_guest_through_podmans_bridge() {
    let scene = Scene::new();
    if !prepare(&scene) {
        return;
    }
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    let _site = scene.far("echo far >page; echo ready; exec busybox httpd -f -p 7000").peer();
    let file = "services:
  web:
    image: lab
    command: sh -c 'wget -qO /tmp/page site.test:7000/page && exec httpd -f -p 80 -h /tmp'
    ports: ['8080:80']
  client:
    image: lab
    command: sleep 600
";
    std::fs::write(scene.lab.path("compose.yaml"), file).unwrap();
    scene
        .host(&format!("{LINKS} podman-compose -f compose.yaml -p app up -d >up.log 2>&1 || {{ cat up.log; exit 1; }}"))
        .run();
    eventually("the service has fetched its page", || {
        scene.far("curl -sf $HOST:8080/page").outcome().stdout == "far\n"
    });
    scene.host("podman exec app_client_1 wget -qO- web/page").prints("far");
    assert_eq!(scene.json("ls")["servers"].as_array().unwrap().len(), 1);
    assert_eq!(scene.stats()["connections"], 1);
    scene.host(&format!("{LINKS} podman-compose -f compose.yaml -p app down -t 0 >/dev/null 2>&1")).run();
    scene.await_no_weir();
}

#[test]
fn a_build_step_is_held_to_an_allow_list() {
    let scene = Scene::new();
    if !prepare(&scene) {
        return;
    }
    let _site = scene.far("echo far >page; echo ready; exec busybox httpd -f -p 7000").peer();
    let steps = "FROM lab\nRUN wget -qO- $REMOTE:7000/page && ! wget -qO- $ELSEWHERE:7000/page";
    let build = "WEIR_OPTIONS=--allow=$REMOTE buildah build --pull-never --network private context";
    let said = scene.host(&format!("{LINKS} mkdir context; echo \"{steps}\" >context/Containerfile; {build}")).run();
    assert_eq!(said.lines().filter(|line| *line == "far").count(), 1, "{said}");
    scene.await_no_weir();
}

#[test]
fn rootlesskit_gets_a_network_and_a_port_through_the_api() {
    let scene = Scene::new();
    if !prepare(&scene) {
        return;
    }
    let _resolver = scene.far("resolver.py $FAR $REMOTE").peer();
    let flags = "--net=slirp4netns --disable-host-loopback --slirp4netns-sandbox=auto --slirp4netns-seccomp=auto --copy-up=/etc \
        --port-driver=slirp4netns -p 0.0.0.0:8080:80/tcp";
    let (mut guest, mut client) =
        (scene.host(&format!("{LINKS} exec rootlesskit {flags} peer.py")).peer(), scene.far_peer());
    guest.answers("lookup site.test", "$REMOTE");
    guest.reaches_far(&scene);
    guest.does("listen $ANY 80");
    client.soon_answers("connect $HOST 8080", "ok");
    guest.answers("accept", "$FAR");
    assert_eq!(scene.status()["guests"].as_array().unwrap().len(), 1);
    guest.exits();
    scene.await_no_weir();
}
