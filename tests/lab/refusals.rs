//! Bad flags and hosts that refuse us: one message, and the command never starts.

use crate::scene::{Scene, assert_refused};

/// Checks `weir run` and `weir doctor` behind a wrapper that imitates a host.
#[track_caller]
fn assert_diagnosed(scene: &Scene, wrapper: &str, cause: &str) {
    let run = scene.host(&format!("{wrapper} weir run -- echo started"));
    assert_refused(&run.outcome(), cause);

    let doctor = scene.host(&format!("{wrapper} weir doctor")).outcome();
    assert_eq!(doctor.status.code(), Some(1), "{doctor:#?}");
    assert!(doctor.stdout.contains(cause) || doctor.stderr.contains(cause), "{doctor:#?}");
}

#[test]
fn the_doctor_passes_a_good_host() {
    let scene = Scene::new();
    assert_ne!(scene.host("weir doctor").run(), "");
    assert_ne!(scene.root("weir doctor").run(), "");
}

#[test]
fn user_namespaces_are_turned_off() {
    // The limit belongs to a user namespace, so it is set in a new one, never the machine's.
    let wrapper = r#"unshare --map-current-user --keep-caps sh -ec '
        echo 0 >/proc/sys/user/max_user_namespaces
        exec setpriv --inh-caps=-all --ambient-caps=-all "$@"' sh"#;
    assert_diagnosed(&Scene::new(), wrapper, "user.max_user_namespaces");
}

#[test]
fn dockers_seccomp_profile_forbids_namespaces() {
    let scene = Scene::new();
    scene.compile("confine");
    assert_diagnosed(&scene, "./confine docker", "seccomp");
}

#[test]
fn ubuntus_apparmor_lets_the_namespace_be_made_and_refuses_its_set_up() {
    let scene = Scene::new();
    scene.compile("confine");
    scene
        .root(
            "mkdir /run/kernel; cd /proc/sys/kernel
             cp cap_last_cap osrelease overflowgid overflowuid /run/kernel
             echo 1 >/run/kernel/apparmor_restrict_unprivileged_userns
             mount --bind /run/kernel /proc/sys/kernel",
        )
        .run();
    assert_diagnosed(&scene, "./confine apparmor", "AppArmor");
}

#[test]
fn a_bad_flag_or_value_is_refused_before_the_command_starts() {
    let scene = Scene::new();
    for (flags, named) in [
        ("--no-such-flag", "--no-such-flag"),
        ("--rate fast", "fast"),
        ("--up 5", "5"),
        ("--down 5M", "5M"),
        ("-p 70000", "70000"),
        ("-p 8080/sctp", "sctp"),
        ("-p 8080-8082:7000-7001", "8080-8082"),
        ("--source nowhere", "nowhere"),
        ("--dns nowhere", "nowhere"),
    ] {
        let run = scene.host(&format!("weir run {flags} -- echo started"));
        assert_refused(&run.outcome(), named);
    }
}

#[test]
fn a_missing_command_is_our_failure() {
    let scene = Scene::new();
    let run = scene.host("weir run --rate 8mbit").outcome();
    assert_eq!(run.status.code(), Some(125), "{run:#?}");
}
