//! `weir links`.

use crate::drop_in::NAMES;
use crate::output;
use netweir_server::guests::command::describe;
use std::path::{Path, PathBuf};

/// Make or remove the links by which podman, rootlesskit, libvirt and QEMU start weir as pasta, passt or slirp4netns
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  weir links install\n  sudo weir links install --dir /usr/local/bin\n  weir links remove"
)]
pub struct Options {
    action: Action,
    /// Where the links are [default: ~/.local/bin]
    #[arg(long)]
    dir: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    Install,
    Remove,
}

pub fn main(options: &Options) -> Result<(), String> {
    let usual = || std::env::home_dir().map(|home| home.join(".local/bin"));
    let directory = options.dir.clone().or_else(usual).ok_or("HOME is not set; give --dir")?;
    let binary = std::env::current_exe()
        .map_err(|error| format!("cannot find this binary: {}; mount /proc", describe(error)))?;
    let failed =
        |error| format!("cannot change {}: {}; give a --dir that you can write", directory.display(), describe(error));
    // Also one to another copy of weir, or to one that has gone.
    let is_ours =
        |link: &Path| link.read_link().is_ok_and(|to| to == binary || to.file_name() == Some("weir".as_ref()));
    let links = NAMES.map(|name| directory.join(name));
    if let Action::Remove = options.action {
        return links.iter().filter(|link| is_ours(link)).try_for_each(|link| {
            std::fs::remove_file(link).map_err(failed)?;
            output::print(&format!("removed {}\n", netweir_control::printable(&link.to_string_lossy())))
        });
    }
    if let Some(other) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link)) {
        return Err(format!(
            "{} is there already, and is not weir; move it away, or give another --dir",
            other.display()
        ));
    }
    std::fs::create_dir_all(&directory).map_err(failed)?;
    for link in &links {
        let draft = link.with_extension(std::process::id().to_string());
        std::os::unix::fs::symlink(&binary, &draft).and_then(|()| std::fs::rename(&draft, link)).map_err(failed)?;
        output::print(&format!(
            "{}\n",
            netweir_control::printable(&format!("{} -> {}", link.display(), binary.display()))
        ))?;
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = |name: &&str| {
        std::env::split_paths(&path).map(|it| it.join(name)).find(|it| it.exists()).is_some_and(|it| is_ours(&it))
    };
    if !NAMES.iter().all(is_found) {
        output::say(&format!("callers will not find these links yet; put {} first in PATH", directory.display()));
    }
    Ok(())
}
