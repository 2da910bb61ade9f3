//! The speed workloads in a rootless container, with each helper that podman can start.

use super::{Report, speed};
use crate::contender::{self, Contender, Field};
use crate::options::Options;
use crate::race::{self, LOADS, Race};
use anyhow::{Context, Result};

/// The runtime wants to see cgroups.
const PREPARATION: &str = "mount -r -t cgroup2 lab /sys/fs/cgroup";

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let podman = options.podman.as_deref().map_or(Ok("podman".into()), std::path::absolute)?;
    let version = contender::version(&podman)?;
    let has_pasta = version.split('.').map_while(|part| part.parse::<u32>().ok()).ge([4, 4]);
    let with = |helper: &Contender, program: &str, network: &str| {
        let line = format!(
            r#"export PODMAN='{}' PATH=~/.local/bin:$PATH; mkdir -p ~/.local/bin && ln -s '{program}' ~/.local/bin/{network} &&
            container.sh prepare </dev/null && exec container.sh --network {network} lab "$@""#,
            podman.display()
        );
        helper.as_shell(&format!("as {network}"), line).after(PREPARATION)
    };
    let peer = |peer: &Contender| {
        let made = match peer.pasta_program() {
            Some(program) => has_pasta.then(|| with(peer, program, "pasta")),
            None => contender::installed("slirp4netns").map(|path| with(peer, &path.to_string_lossy(), "slirp4netns")),
        };
        made.map(|made| made.labelled(&peer.label))
    };
    let peers: Vec<_> = field.peers.iter().filter_map(peer).collect();
    // First, so that the last table compares each form in podman with it.
    let mut weirs = vec![field.weirs[0].clone().labelled("weir run")];
    for weir in &field.weirs {
        let program = weir.weir_program().context("it is not weir")?;
        weirs.extend(has_pasta.then(|| with(weir, program, "pasta")));
        weirs.push(with(weir, program, "slirp4netns"));
    }
    let title = &format!("In podman {version}");
    race::run(&Race { title, peers: &peers, weirs: &weirs, workloads: &LOADS, target: speed::target }, field, options)
}
