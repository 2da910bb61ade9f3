//! A lab with the binaries installed and an agent on each host.

use crate::agent::Request;
use crate::agent::processes::Process;
use crate::agent::programs::last_line;
use crate::agent::services::Service;
use crate::contender::{Contender, Field};
use crate::session::Session;
use anyhow::{Context, Result, ensure};
use netweir_lab::{BIN, FAR_V4, HOST_V4, Lab, Process as Child};
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

/// The far host's server has this port, and transfers take those after it.
const PORT: u16 = 5001;

/// Where the far host's server listens.
pub fn server_address() -> SocketAddr {
    SocketAddr::new(FAR_V4.parse().expect("the lab's address is valid"), PORT)
}

/// Where the far host reaches a listener of the host's, or of a guest's.
pub fn host_address(port: u16) -> SocketAddr {
    SocketAddr::new(HOST_V4.parse().expect("the lab's address is valid"), port)
}

pub fn wildcard(port: u16) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, port).into()
}

/// Where a lab has this program.
pub fn bench_path() -> String {
    format!("{BIN}/bench.d/netweir-bench")
}

/// Where a lab has one of the weir binaries. Each is called `weir`, as its name selects its mode.
pub fn weir_path(index: usize) -> String {
    format!("{BIN}/weir{index}.d/weir")
}

pub struct Testbed {
    /// An agent on the far host.
    pub far: Session,
    /// An agent on the host as root, outside every contender.
    pub observer: Session,
    last_port: u16,
    /// Last, so that the agents can end in order first.
    pub lab: Lab,
}

impl Testbed {
    pub fn new(field: &Field) -> Result<Self> {
        Self::in_lab(Lab::new()?, field)
    }

    pub fn with_round_trip(field: &Field, round_trip: Duration) -> Result<Self> {
        Self::in_lab(Lab::with_round_trip(round_trip)?, field)
    }

    fn in_lab(lab: Lab, field: &Field) -> Result<Self> {
        install(&lab, &std::env::current_exe()?, &bench_path())?;
        for (index, binary) in field.binaries.iter().enumerate() {
            install(&lab, binary, &weir_path(index))?;
        }
        let [far, observer] = [lab.far(bench_path()), lab.host_root(bench_path())].map(|mut command| {
            command.arg("agent");
            Session::start(command)
        });
        Ok(Self { far: far?, observer: observer?, last_port: PORT, lab })
    }

    /// Starts an agent as the contender's guest, run by the ordinary user.
    pub fn guest(&self, contender: &Contender) -> Result<Session> {
        self.prepare(contender)?;
        self.another_guest(contender)
    }

    fn prepare(&self, contender: &Contender) -> Result<()> {
        if let Some(line) = contender.preparation() {
            self.lab.install_guests()?;
            Child::run(self.lab.host_root("sh").args(["-ec", line]))?.succeeded()?;
        }
        Ok(())
    }

    /// As [`Self::guest`], in a lab that has had one of this contender's.
    pub fn another_guest(&self, contender: &Contender) -> Result<Session> {
        let argv = contender.wrap(&[&bench_path(), "agent"]);
        let mut command = self.lab.host(&argv[0]);
        command.args(&argv[1..]).envs(contender.env.iter().cloned());
        Session::start(command)
    }

    /// Starts the far host's server.
    pub fn serve(&mut self, service: Service) -> Result<SocketAddr> {
        let address = server_address();
        self.far.tell(Request::Serve { service, address })?;
        Ok(address)
    }

    /// Starts another agent on the far host, and gives it an address of its own to listen at.
    pub fn another_far(&mut self) -> Result<(Session, SocketAddr)> {
        let mut command = self.lab.far(bench_path());
        command.arg("agent");
        self.last_port += 1;
        Ok((Session::start(command)?, SocketAddr::new(server_address().ip(), self.last_port)))
    }

    /// Runs shell lines as the ordinary user, with this contender as `weir`.
    pub fn script(&self, weir: &Contender, lines: &str) -> Result<()> {
        let directory =
            weir.weir_program().and_then(|program| Path::new(program).parent()).context("it is not weir")?;
        let mut shell = self.lab.host("sh");
        shell.args(["-ec", &format!("PATH={}:$PATH\n{lines}", directory.display())]).envs(weir.env.iter().cloned());
        let outcome = Child::run(&mut shell)?;
        ensure!(outcome.status.success(), "{}", last_line(&outcome.stderr));
        Ok(())
    }

    pub fn processes(&mut self) -> Result<Vec<Process>> {
        self.observer.ask(Request::Processes)
    }
}

fn install(lab: &Lab, binary: &Path, inside: &str) -> Result<()> {
    lab.install([binary])?;
    let installed = lab.path(BIN).join(binary.file_name().context("a binary has no name")?);
    let target = lab.path(inside);
    let directory = target.parent().expect("it is in a directory");
    fs::create_dir(directory)?;
    fs::set_permissions(directory, fs::metadata(&installed)?.permissions())?;
    Ok(fs::rename(installed, target)?)
}
