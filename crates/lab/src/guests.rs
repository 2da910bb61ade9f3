//! Programs that run a command as a container or a machine. Each says at its top how it is called.

use crate::{BIN, Lab, Process};
use std::io;
use std::path::Path;

const FILES: [&str; 5] = ["container.sh", "online.sh", "qemu.sh", "synthetic.c", "uml.sh"];

impl Lab {
    /// Puts `container.sh`, `online.sh`, `qemu.sh`, `synthetic` and `uml.sh` into [`BIN`].
    pub fn install_guests(&self) -> io::Result<()> {
        self.install(FILES.map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("src/guests").join(name)))?;
        let mut compile = self.host_root("cc");
        compile.args(["-O2", "-o", &format!("{BIN}/synthetic"), &format!("{BIN}/synthetic.c")]);
        Process::run(&mut compile)?.succeeded().map(drop)
    }
}
