//! Scripts on three hosts, which share tuples through a real etcd.

use netweir_lab::ETCD;

use crate::handover::installed;
use crate::scene::{Peer, Scene, eventually};
use crate::server::parse;

const HOSTS: [u8; 3] = [1, 2, 3];

struct Fleet {
    scene: Scene,
    etcd: String,
    /// Each with its pid. Its messages are its answers.
    scripts: Vec<(Peer, String)>,
}

impl Fleet {
    fn running(example: &str) -> Fleet {
        let scene = Scene::new();
        scene.lab.install([installed("etcd")]).unwrap();
        let (etcd, file) = (scene.lab.etcd("http", "").unwrap(), scene.example(example));
        let start = |host| {
            scene.lab.add_host(host).unwrap();
            // The first endpoint is dead.
            let flags = format!("--etcd $FAR:1,{ETCD} --lease 3s --member host{host}");
            let line = format!("weir vif add /f; echo $$; exec weir script {flags} {file} /f 12mbit 2>&1 >/dev/null");
            let mut script = scene.on_host(host, &line).start();
            let pid = script.answer();
            (script, pid)
        };
        Fleet { scripts: HOSTS.map(start).into(), scene, etcd }
    }

    /// In Mbit/s, going up.
    fn rate(&self, host: u8) -> f64 {
        let listing = parse(&self.scene.on_host(host, "weir vif ls /f --json").run());
        listing["vifs"][0]["up"]["rate"].as_f64().unwrap_or(f64::INFINITY) / 1e6
    }

    fn has(&self, rates: &[f64]) -> bool {
        HOSTS.into_iter().zip(rates).all(|(host, rate)| (self.rate(host) - rate).abs() < 0.3)
    }

    #[track_caller]
    fn comes_to(&self, rates: &[f64]) {
        eventually(&format!("the rates are {rates:?}"), || self.has(rates));
    }

    #[track_caller]
    fn hears(&mut self, words: &str) {
        for (script, _) in &mut self.scripts {
            let said = script.answer();
            assert!(said.contains(words), "{said}");
        }
    }

    #[track_caller]
    fn keeps(&self, rates: &[f64], seconds: u64) {
        let start = std::time::Instant::now();
        while start.elapsed().as_secs() < seconds {
            assert!(self.has(rates), "{:?}", HOSTS.map(|host| self.rate(host)));
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }

    fn signal(&mut self, index: usize, signal: &str) -> bool {
        let (script, pid) = self.scripts.remove(index);
        self.scene.root(&format!("kill -{signal} {pid}")).run();
        script.finish().status.success()
    }

    /// It sends until its input ends.
    fn upload(&self, host: u8) -> Peer {
        let send = "cat /dev/zero >/dev/tcp/$REMOTE/7000 & echo ready; read || kill $!";
        self.scene.on_host(host, &format!("weir run --vif /f -- bash -c '{send}'; weir flows kill /f")).peer()
    }
}

#[test]
fn hosts_divide_a_rate_evenly_and_take_over_the_share_of_a_dead_one() {
    let mut fleet = Fleet::running("even.js");
    fleet.comes_to(&[4.0; 3]);
    // The range of all keys.
    let all = |method| format!(r#"curl -sf {ETCD}/v3/kv/{method} -d '{{"key": "AA==", "range_end": "AA=="}}'"#);
    fleet.scene.host(&all("deleterange")).run();
    eventually("each has put its key back", || parse(&fleet.scene.host(&all("range")).run())["count"] == "3");
    fleet.comes_to(&[4.0; 3]);
    fleet.scene.on_host(3, "ip link set eth0 down").run();
    fleet.signal(2, "KILL");
    fleet.comes_to(&[6.0, 6.0, 4.0]);
    assert!(fleet.signal(1, "TERM"));
    fleet.comes_to(&[12.0, 6.0, 4.0]);
}

#[test]
fn without_etcd_each_host_keeps_its_share_also_while_the_others_return() {
    let mut fleet = Fleet::running("even.js");
    fleet.comes_to(&[4.0; 3]);
    fleet.scene.far_firewall("tcp dport 2379 drop");
    fleet.hears("the tuples stay as they are");
    // Every lease runs out.
    fleet.keeps(&[4.0; 3], 3);
    fleet.scene.far("nft flush ruleset").run();
    fleet.hears("answers again");
    fleet.keeps(&[4.0; 3], 6);

    fleet.scene.far(&format!("kill -KILL {}", fleet.etcd)).run();
    fleet.hears("the tuples stay as they are");
    fleet.signal(2, "KILL");
    fleet.keeps(&[4.0; 3], 1);
    fleet.scene.lab.etcd("http", "").unwrap();
    fleet.hears("answers again");
    fleet.comes_to(&[6.0, 6.0, 4.0]);
}

#[test]
fn the_rate_goes_where_the_demand_is_also_after_the_leaders_death() {
    let mut fleet = Fleet::running("demand.js");
    let sink = "import socket, threading\nl = socket.create_server(('', 7000)); print('ready', flush=True)\n\
                def sink(c):\n while c.recv(1 << 16): pass\nwhile True: threading.Thread(target=sink, args=l.accept()[:1]).start()";
    let _sink = fleet.scene.far(&format!("exec python3 -c \"{sink}\"")).peer();
    fleet.comes_to(&[0.2; 3]);
    let second = fleet.upload(2);
    fleet.comes_to(&[0.2, 12.0, 0.2]);
    let _third = fleet.upload(3);
    fleet.comes_to(&[0.2, 6.0, 6.0]);
    fleet.signal(0, "KILL");
    second.exits();
    fleet.comes_to(&[0.2, 0.2, 12.0]);
}

#[test]
fn etcd_is_reached_over_tls_with_a_password_or_the_cause_is_named() {
    let scene = Scene::new();
    scene.lab.install([installed("etcd")]).unwrap();
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -config /dev/null";
    scene
        .host(&format!(
            "{make} -subj /CN=ca -addext basicConstraints=critical,CA:TRUE -keyout ca.key -out ca.pem
         {make} -subj /O=lab -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:$FAR -keyout key.pem -out cert.pem"
        ))
        .run();
    scene
        .lab
        .etcd("https", "--cert-file cert.pem --key-file key.pem --client-cert-auth --trusted-ca-file ca.pem")
        .unwrap();
    let post = |method: &str, body: &str| {
        scene
            .host(&format!(
                "curl -sf --cacert ca.pem --cert cert.pem --key key.pem https://{ETCD}/v3/auth/{method} -d '{body}'"
            ))
            .run()
    };
    post("user/add", r#"{"name": "root", "password": "se:same"}"#);
    post("role/add", r#"{"name": "root"}"#);
    post("user/grant", r#"{"user": "root", "role": "root"}"#);
    post("enable", "{}");
    scene.write(
        "s.js",
        "const t = weir.tuple('t'); t.value = 1; t.onChange(() => t.written && t.revision >= t.written && weir.exit())",
    );
    let run = |variables: &str| scene.host(&format!("{variables} weir script --etcd https://{ETCD} s.js"));
    let tls = "ETCDCTL_CACERT=ca.pem ETCDCTL_CERT=cert.pem ETCDCTL_KEY=key.pem";
    run(&format!("{tls} ETCDCTL_USER=root:se:same")).runs_silently();
    run(&format!("{tls} ETCDCTL_USER=root:wrong")).fails_with("authentication failed");
    run("").fails_with("certificate");
    run("ETCDCTL_CACERT=s.js").fails_with("has no certificate");
    scene.host("weir script --etcd $FAR:1 s.js").fails_with("refused");
}
