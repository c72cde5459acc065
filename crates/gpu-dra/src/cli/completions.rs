//! `gpu-dra completions`.

use clap_complete::Shell;
use output::print;
use process::Fatal;

#[derive(clap::Args)]
pub struct CompletionsOptions {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(options: &CompletionsOptions, all: &clap::Command) -> Result<(), Fatal> {
    // Filter out the hidden commands, which the generators would complete too.
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("gpu-dra").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    // Generate into memory, since the generators panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "gpu-dra", &mut script);
    // For bash, clap_complete 4.6 spells the dash in the name in two ways, and then completes no flags.
    print(&String::from_utf8(script)?.replace("gpu__subcmd__dra", "gpu__dra"))
}
