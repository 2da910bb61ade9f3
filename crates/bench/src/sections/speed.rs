//! `weir run` against native networking and its peers.

use super::Report;
use crate::contender::Field;
use crate::options::Options;
use crate::race::{self, Race, Target};
use crate::workload::Workload;
use anyhow::Result;
use clap::ValueEnum;

pub fn target(workload: Workload) -> Option<Target> {
    use Workload::*;
    match workload {
        TcpUp | TcpDown | Udp => Some(Target::TimesBestPeer(1.1)),
        RoundTrip | HttpKept | HttpFresh => Some(Target::TimesBestPeer(1.0)),
        Start => Some(Target::Milliseconds(15.0)),
        UdpDown | Trickle => None,
    }
}

pub fn run(field: &Field, options: &Options) -> Result<Report> {
    let workloads = Workload::value_variants();
    race::run(&Race { title: "Speed", peers: &field.peers, weirs: &field.weirs, workloads, target }, field, options)
}
