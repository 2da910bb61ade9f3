//! Choosing the configuration file, and applying it.

use crate::{output, users};
use netweir_control::Client;
use netweir_control::config::{self, Config};
use std::path::Path;

/// This file, or else the default one, which must then exist.
pub fn read(file: Option<&Path>) -> Result<Config, String> {
    let file = file.map(Path::to_path_buf).or_else(config::default_file);
    Config::read(&file.ok_or("cannot find the configuration: you have no home; use --config")?, users::id)
}

pub fn read_default() -> Result<Option<Config>, String> {
    let file = config::default_file().filter(|file| file.symlink_metadata().is_ok());
    file.map(|file| read(Some(&file))).transpose()
}

pub fn apply(config: &Config, client: &Client) -> Result<(), String> {
    config.apply(client).map(|warnings| warnings.iter().for_each(|warning| output::say(warning)))
}
