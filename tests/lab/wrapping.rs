//! Apart from its network, the command runs as it would natively.

use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use crate::rates::Ceiling;
use crate::scene::{
    Peer, Scene, as_native, as_native_in_both_families, assert_one_message, eventually, in_both_families,
};

#[test]
fn the_status_is_the_commands_and_nothing_is_added_to_its_output() {
    as_native(|scene| {
        for status in [0, 1, 42, 255] {
            let line = format!("exec $WEIR sh -c 'echo out; echo err >&2; exit {status}'");
            let run = scene.host(&line).outcome();
            assert_eq!(run.status.code(), Some(status));
            assert_eq!((&*run.stdout, &*run.stderr), ("out\n", "err\n"));
        }
    });
}

#[test]
fn weir_dies_by_the_commands_signal() {
    as_native(|scene| {
        for signal in [2, 9, 13, 15] {
            let line = format!("exec $WEIR sh -c 'kill -{signal} $$'");
            assert_eq!(scene.host(&line).outcome().status.signal(), Some(signal));
        }
    });
}

#[test]
fn a_command_that_cannot_run_gives_126_and_a_missing_one_127() {
    let scene = Scene::new();
    scene.host("touch plain").run();
    for (command, status) in [("./plain", 126), ("/tmp", 126), ("no-such-command", 127)] {
        let run = scene.host(&format!("weir run -- {command}")).outcome();
        assert_eq!(run.status.code(), Some(status), "{run:#?}");
        assert_one_message(&run, command);
    }
}

#[test]
fn arguments_environment_directory_and_umask_are_the_callers() {
    as_native(|scene| {
        scene
            .host(
                r#"mkdir 'a b'; cd 'a b'; umask 027
                   WORD='x y' $WEIR sh -c 'printf "[%s]" "$@" "$WORD" "$(pwd -P)" $(umask)' \
                       sh '' --rate -- '*'"#,
            )
            .prints("[][--rate][--][*][x y][/tmp/home/a b][0027]");
    });
}

#[test]
fn the_command_finds_its_vif_in_the_environment() {
    let scene = Scene::new();
    let vif = scene.host("weir run -- printenv WEIR_VIF").run();
    assert!(vif.contains('/'), "{vif}");
}

#[test]
fn ignored_and_blocked_signals_are_inherited_unchanged() {
    let scene = Scene::new();
    for settings in ["", "--ignore-signal=HUP,PIPE,CHLD --block-signal=USR1"] {
        let masks = |weir| {
            let line = format!("env {settings} {weir} grep -E 'Sig(Ign|Blk)' /proc/self/status");
            scene.host(&line).run()
        };
        assert_eq!(masks("weir run --"), masks(""));
    }
}

#[test]
fn pipes_carry_data_and_end_as_usual() {
    as_native(|scene| {
        scene.host("seq 100000 | $WEIR cat | tail -1").prints("100000");
        scene.host("$WEIR yes | head -1; echo ${PIPESTATUS[0]}").prints("y\n141");
    });
}

#[test]
fn the_command_has_the_callers_descriptors_and_no_others() {
    as_native(|scene| {
        scene.host("$WEIR bash -c 'cat <&7 >&200' 7<<<passed 200>file; cat file").prints("passed");
        let list = "sh -c 'ls /proc/$$/fd; :' 7</dev/null";
        let native = scene.host(list).run();
        scene.host(&format!("$WEIR {list}")).prints(&native);
    });
}

#[test]
fn a_pipe_that_the_command_closes_ends_while_it_runs() {
    as_native(|scene| {
        let line = "mkfifo pipe; (cat pipe; echo closed) &
                    exec $WEIR sh -c 'exec 3>&-; read _' 3>pipe";
        let mut run = scene.host(line).start();
        run.ends_with("closed");
        run.begins("go on");
        run.exits();
    });
}

/// Starts `signals.py` in a process group of its own, and returns the leader's pid.
fn signal_watcher(scene: &Scene) -> (Peer, String) {
    let mut watcher = scene.host("echo $$; exec setsid $WEIR signals.py").start();
    let pid = watcher.answer();
    watcher.ends_with("ready");
    (watcher, pid)
}

#[test]
fn signals_to_weir_reach_the_command() {
    as_native(|scene| {
        let (mut watcher, pid) = signal_watcher(scene);
        for signal in ["HUP", "INT", "QUIT", "USR1", "USR2", "WINCH", "TERM"] {
            scene.host(&format!("kill -{signal} {pid}")).run();
            watcher.ends_with(&format!("SIG{signal}"));
        }
        assert_eq!(watcher.finish().status.code(), Some(42));
    });
}

#[test]
fn a_signal_to_the_process_group_arrives_once() {
    as_native(|scene| {
        let (mut watcher, pid) = signal_watcher(scene);
        for signal in ["INT", "HUP", "USR1", "INT", "TERM"] {
            scene.host(&format!("kill -{signal} -- -{pid}")).run();
            watcher.ends_with(&format!("SIG{signal}"));
            // Time for a second copy to spoil the next answer.
            sleep(Duration::from_millis(100));
        }
        assert_eq!(watcher.finish().stdout, "");
    });
}

#[test]
fn killing_weir_kills_the_command() {
    as_native(|scene| {
        let (watcher, pid) = signal_watcher(scene);
        scene.host(&format!("kill -KILL {pid}")).run();
        // This also waits until the command has let go of its output.
        assert_eq!(watcher.finish().status.signal(), Some(9));
    });
}

fn terminal(scene: &Scene) -> Peer {
    let mut terminal = scene.host("terminal.py").peer();
    terminal.does("see prompt>");
    terminal
}

#[test]
fn ctrl_c_ends_the_command() {
    as_native(|scene| {
        let mut terminal = terminal(scene);
        terminal.does("type $WEIR cat -n");
        terminal.does("type hello");
        terminal.does("see 1\thello");
        terminal.does("control C");
        terminal.does("see prompt>");
        terminal.does("type echo status $?");
        terminal.does("see status 130");
    });
}

#[test]
fn ctrl_c_leaves_the_network_to_a_command_that_survives_it() {
    as_native(|scene| {
        let mut server = scene.far_peer();
        server.does("listen $FAR 7000");
        let mut terminal = terminal(scene);
        terminal.does("type $WEIR env --ignore-signal=INT peer.py");
        terminal.does("see ready");
        terminal.does("control C");
        terminal.does("type connect $FAR 7000");
        server.answers("accept", "$HOST");
    });
}

#[test]
fn ctrl_z_stops_the_command_and_fg_resumes_it_with_its_connection() {
    as_native(|scene| {
        let mut server = scene.far_peer();
        server.does("listen $FAR 7000");
        let mut terminal = terminal(scene);
        terminal.does("type $WEIR peer.py");
        terminal.does("see ready");
        terminal.does("type connect $FAR 7000");
        terminal.does("see ok");
        server.answers("accept", "$HOST");

        terminal.does("control Z");
        terminal.does("see Stopped");
        terminal.does("see prompt>");
        server.does("send meanwhile");
        terminal.does("type fg");
        terminal.does("see peer.py");
        terminal.does("type recv");
        terminal.does("see meanwhile");
    });
}

#[test]
fn the_command_learns_of_a_resized_window() {
    as_native(|scene| {
        let mut terminal = terminal(scene);
        terminal.does("type $WEIR signals.py");
        terminal.does("see ready");
        terminal.does("resize 50 132");
        terminal.does("see SIGWINCH 50x132");
    });
}

#[test]
fn a_child_left_in_the_background_keeps_its_network_and_its_limit() {
    let scene = Scene::new();
    // The child waits for a line, so that it speaks only after the prompt is back.
    let mut child = scene.host("weir run --rate 8mbit -- sh -c '(read _; peer.py) <&3 &' 3<&0; echo prompt").start();
    child.ends_with("prompt");
    sleep(Duration::from_secs(1));
    child.answers("wake up", "ready");

    let mut server = scene.server_for(&mut child);
    let ceiling = Ceiling::from_now(8);
    child.pours_into(&mut server, 1_500_000);
    ceiling.admits(1_500_000);

    child.does("listen $LOOPBACK 7001");
    scene.host_peer().does("connect $LOOPBACK 7001");
}

#[test]
fn a_daemon_does_not_make_weir_hold_the_callers_pipe() {
    as_native(|scene| {
        scene.host("echo $($WEIR sh -c 'sleep 600 </dev/null >/dev/null 2>&1 & echo started')").prints("started");
    });
}

#[test]
fn the_command_is_the_user_with_no_capabilities() {
    as_native(|scene| {
        scene
            .host("$WEIR sh -c 'id -u; id -g; touch file; grep CapEff /proc/self/status'")
            .prints("1000\n1000\nCapEff:\t0000000000000000");
        scene.host("stat -c %u:%g file").prints("1000:1000");
    });
}

#[test]
fn a_root_guest_is_root_and_has_a_network() {
    as_native_in_both_families(|scene| {
        scene.root("$WEIR id -u").prints("0");
        let mut guest = scene.root("$WEIR peer.py").peer();
        let mut server = scene.server_for(&mut guest);
        guest.talks_with(&mut server);
        guest.does("listen $ANY 80");
        server.does("connect $HOST 80");
    });
}

#[test]
fn a_root_guest_keeps_its_power_over_other_users_files() {
    as_native(|scene| {
        if scene.lab.require_real_root("to have a second user") {
            scene.host("umask 077; echo private >file").run();
            scene
                .root("$WEIR sh -ec 'cat file; stat -c %u file; chown 7:7 file'; stat -c %u file")
                .prints("private\n1000\n7");
        }
    });
}

#[test]
fn a_root_guest_has_no_way_back_to_the_hosts_network() {
    let scene = Scene::new();
    scene.root("ip netns attach host 1").run();
    for way_back in [
        "nsenter --net=/proc/1/ns/net true",
        "nsenter --net=/run/netns/host true",
        "ip link add inner type veth peer name outer netns 1",
    ] {
        let attempt = format!("weir run -- sh -c '{way_back} || echo refused'");
        scene.root(&attempt).prints("refused");
        // Outside, root can do just that.
        scene.root(way_back).run();
    }
}

#[test]
fn git_clones_over_ssh_despite_a_root_owned_configuration_file() {
    as_native(|scene| {
        if !scene.lab.require_real_root("to own ssh's configuration") {
            return;
        }
        scene
            .root(
                r"mkdir -p /etc/ssh/ssh_config.d; cd /etc/ssh
                  echo 'Include /etc/ssh/ssh_config.d/*.conf' >ssh_config
                  printf '%s\n' 'Host forge' HostName\ $FAR 'StrictHostKeyChecking no' \
                      >ssh_config.d/forge.conf
                  dropbearkey -t ed25519 -f /run/host-key",
            )
            .run();
        scene
            .host(
                "mkdir -m 700 .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
                 cp .ssh/id_ed25519.pub .ssh/authorized_keys
                 git init -q origin; cd origin; echo hello >README; git add README
                 git -c user.name=user -c user.email=user@host.test commit -qm first",
            )
            .run();
        let _server = scene.far("dropbear -FEs -r /run/host-key").start();
        scene.far_peer().soon_answers("connect $FAR 22", "ok");
        scene.host("$WEIR git clone -q forge:origin copy; cat copy/README").prints("hello");
    });
}

#[test]
fn bubblewrap_works_inside_and_keeps_the_network() {
    as_native(|scene| {
        let bwrap = "bwrap --unshare-user --unshare-pid --ro-bind / / --dev /dev --proc /proc";
        let mut guest = scene.host(&format!("$WEIR {bwrap} peer.py")).peer();
        let mut server = scene.server_for(&mut guest);
        guest.talks_with(&mut server);
    });
}

#[test]
fn a_sandbox_with_its_own_network_namespace_keeps_its_ports_to_itself() {
    as_native(|scene| {
        let mut service = scene.host_peer();
        service.does("listen $LOOPBACK 7000");
        // The namespaces that Chromium's sandbox makes.
        let unshare = "unshare --map-root-user --net --pid --fork";
        let mut sandbox = scene.host(&format!("$WEIR {unshare} sh -c 'ip link set lo up; peer.py'")).peer();
        sandbox.answers("connect $FAR 7000", "ENETUNREACH");
        sandbox.does("listen $LOOPBACK 7000");
        sandbox.does("listen $LOOPBACK 7001");
        service.answers("connect $LOOPBACK 7001", "ECONNREFUSED");
    });
}

#[test]
fn a_nested_guest_has_the_network_and_localhost_both_ways() {
    in_both_families(|scene| {
        let mut guest = scene.guest_with("-- weir run");
        let mut server = scene.server_for(&mut guest);
        guest.talks_with(&mut server);

        let mut neighbour = scene.host_peer();
        neighbour.does("listen $LOOPBACK 7001");
        guest.does("connect $LOOPBACK 7001");
        neighbour.answers("accept", "$LOOPBACK");

        // A nested server learns of listeners by polling.
        guest.does("listen $LOOPBACK 7002");
        eventually("the inner port opens on the host", || neighbour.ask("connect $LOOPBACK 7002") == "ok");
        guest.answers("accept", "$LOOPBACK");
        guest.talks_with(&mut neighbour);
    });
}

#[test]
fn a_shell_that_suspends_itself_gives_the_terminal_back_until_fg() {
    as_native(|scene| {
        let mut terminal = terminal(scene);
        terminal.does("type PS1='inner'\\> $WEIR bash --norc --noediting");
        terminal.does("see inner>");
        terminal.does("type suspend");
        terminal.does("see Stopped");
        terminal.does("see prompt>");
        terminal.does("type fg");
        terminal.does("see inner>");
        terminal.does("type exit 7");
        terminal.does("see prompt>");
        terminal.does("type echo status $?");
        terminal.does("see status 7");
    });
}
