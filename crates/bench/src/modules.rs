//! The example plug-ins, which `make -C plugins` builds.

use crate::options::Options;
use crate::testbed::Testbed;
use anyhow::{Result, ensure};
use netweir_lab::BIN;

/// Copies one into the lab, and gives its path there.
pub fn install(testbed: &Testbed, options: &Options, file: &str) -> Result<String> {
    let built = options.plugins.join(file);
    ensure!(built.is_file(), "{file} is not built; run `make -C plugins`, or name its directory with --plugins");
    testbed.lab.install([built])?;
    Ok(format!("{BIN}/{file}"))
}
