//! `preflight`: what a move to gpu-dra would break, and the commands for the move.

mod commands;
mod findings;
mod stack;

use output::finding::Report;
use output::text::{self, printable};
use output::{Fatal, Output, print};
use serde::Serialize;

pub use self::commands::Target;
use self::stack::Stack;
use crate::access::Access;

#[derive(Serialize)]
struct Preflight {
    #[serde(flatten)]
    report: Report,
    commands: Vec<String>,
}

pub fn run(access: &Access, target: &Target, output: Output) -> Result<(), Fatal> {
    let stack = access.run(async |client| Ok(Stack::read(&client).await?))?;
    let preflight =
        Preflight { report: findings::of(&stack), commands: commands::of(&stack, access, target) };
    match output {
        Output::Json => print(&text::json(&preflight)?)?,
        Output::Text => {
            let commands =
                String::from_iter(preflight.commands.iter().map(|line| format!("  {}\n", printable(line))));
            let heading = if commands.is_empty() { "" } else { "\nOnce nothing fails, run:\n" };
            print(&format!("{}{heading}{commands}", preflight.report.to_text()))?;
        }
    }
    preflight.report.outcome()
}
