//! Asks a daemon whether it is ready. Its protocol is private, so the question goes through `nvidia-imex-ctl`.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

/// The program's path in a library volume.
pub const CONTROL_PROGRAM: &str = "bin/nvidia-imex-ctl";
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// Which daemon to ask. The default address is never used, since another daemon may be listening there.
pub enum Target<'a> {
    ConfiguredBy(&'a Path),
    Socket(&'a Path),
}

/// One of a volume's programs, with the volume's libraries.
pub(crate) fn command(volume: &Path, program: &str) -> Command {
    let mut command = Command::new(volume.join(program));
    command.env_clear().env("PATH", volume.join("bin")).env("LD_LIBRARY_PATH", volume.join("lib64"));
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub async fn ask_if_ready(volume: &Path, target: Target<'_>) -> Result<(), String> {
    let mut command = command(volume, CONTROL_PROGRAM);
    match target {
        Target::ConfiguredBy(file) => command.arg("-c").arg(file),
        Target::Socket(socket) => command.arg(OsString::from_iter(["--u=".as_ref(), socket.as_os_str()])),
    };
    let output = tokio::time::timeout(ANSWER_LIMIT, command.arg("-q").output())
        .await
        .map_err(|_| format!("it does not answer within {ANSWER_LIMIT:?}"))?
        .map_err(|cause| format!("cannot run nvidia-imex-ctl: {cause}"))?;
    let answer = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() && answer.lines().any(|line| line.trim() == "READY") {
        Ok(())
    } else {
        Err(format!("nvidia-imex-ctl says {:.200?}", answer.trim()))
    }
}
