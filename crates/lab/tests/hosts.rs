//! The lab keeps its own promises.

use std::io;
use std::process::Command;
use std::time::Duration;

use netweir_lab::{FAR_V4, FAR_V6, HOST_V4, HOST_V6, Lab, PATIENCE, Process};

fn output(command: &mut Command) -> io::Result<String> {
    Ok(Process::run(command)?.succeeded()?.stdout)
}

#[test]
fn the_hosts_reach_each_other() -> io::Result<()> {
    let lab = Lab::new()?;
    for address in [FAR_V4, FAR_V6, "198.51.100.7", "2001:db8:2::7"] {
        assert!(output(lab.host("ping").args(["-c1", address]))?.contains("1 received"));
    }
    for address in [HOST_V4, HOST_V6] {
        assert!(output(lab.far("ping").args(["-c1", address]))?.contains("1 received"));
    }
    Ok(())
}

#[test]
fn the_user_has_no_privilege() -> io::Result<()> {
    let lab = Lab::new()?;
    let script = "id -un; touch file; pwd; grep CapEff /proc/self/status";
    assert_eq!(output(lab.host("sh").args(["-ec", script]))?, "user\n/tmp/home\nCapEff:\t0000000000000000\n");
    assert!(lab.path("file").exists());
    let link_down = ["link", "set", "eth0", "down"];
    assert!(output(lab.host("ip").args(link_down)).is_err());
    assert!(output(lab.host_root("ip").args(link_down)).is_ok());
    Ok(())
}

#[test]
fn nothing_outlives_the_lab() -> io::Result<()> {
    let lab = Lab::new()?;
    let script = "setsid sleep 600 & echo started";
    let mut orphan = Process::spawn(lab.host("sh").args(["-c", script]))?;
    assert_eq!(orphan.read_line(PATIENCE)?, "started");
    assert!(orphan.finish(Duration::from_millis(100)).is_err());
    drop(lab);
    orphan.finish(PATIENCE).map(drop)
}

#[test]
fn a_delayed_link_takes_its_round_trip() -> io::Result<()> {
    let lab = Lab::with_round_trip(Duration::from_millis(50))?;
    for address in [FAR_V4, FAR_V6] {
        let report = output(lab.host("ping").args(["-c2", "-i0.2", address]))?;
        let (_, times) = report.split_once("mdev = ").expect("ping prints times");
        let (least, _) = times.split_once('/').expect("ping prints several times");
        assert!(least.parse::<f64>().is_ok_and(|ms| ms >= 50.0), "{report}");
    }
    Ok(())
}

#[test]
fn a_narrowed_link_takes_its_time_and_drops_what_its_queue_cannot_hold() -> io::Result<()> {
    let lab = Lab::with_round_trip(Duration::from_millis(2))?;
    if let Err(error) = lab.narrow(1_000_000_000, 100_000) {
        assert!(error.to_string().contains("kind is unknown"), "{error}");
        netweir_lab::skip("the kernel's tbf");
        return Ok(());
    }
    let ping = || Process::run(lab.host("ping").args(["-c1", "-s30000", "-W2", FAR_V4]));
    lab.narrow(2_000_000, 100_000)?;
    let report = ping()?.succeeded()?.stdout;
    let time = report.split_once("time=").and_then(|(_, rest)| rest.split(' ').next()?.parse::<f64>().ok());
    // Each way, all but the burst waits for the rate.
    assert!(time.is_some_and(|ms| ms >= 2.0 * 26_900.0 * 8.0 / 2000.0), "{report}");
    lab.narrow(100_000, 5000)?;
    assert!(ping()?.stdout.contains(" 0 received"));
    Ok(())
}
