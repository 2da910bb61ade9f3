//! `weir hook`: `cmd @512Kbps` at a shell's prompt.

mod rewrite;

use crate::output;

/// Print the shell code that makes `CMD @512Kbps` run CMD at that rate, at the prompt
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  eval \"$(weir hook bash)\"        # in ~/.bashrc
  eval \"$(weir hook zsh)\"         # in ~/.zshrc
  curl -O https://example.org/big.iso @512Kbps")]
pub struct Options {
    #[arg(ignore_case = true)]
    shell: Shell,
    /// Print this line as it is to be run
    #[arg(long, hide = true)]
    line: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
}

pub fn main(options: &Options) -> Result<(), String> {
    output::print(&match (&options.line, options.shell) {
        (Some(line), _) => rewrite::rewrite(line),
        (None, Shell::Bash) => include_str!("hook.bash").into(),
        (None, Shell::Zsh) => include_str!("hook.zsh").into(),
    })
}
