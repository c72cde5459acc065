//! The simulated `nvidia-cuda-mps-control`: the daemon, and the front end that talks to it.

mod commands;
mod common;
#[path = "../../src/model/mod.rs"]
pub mod model;

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use commands::Daemon;
use common::{log, pipe_directory};
use model::identity::View;

const FIRST_MULTI_USER_BRANCH: &str = "570";
const POLL: Duration = Duration::from_millis(100);

fn connect() -> io::Result<UnixStream> {
    UnixStream::connect(pipe_directory().join("control"))
        .map_err(|_| io::Error::other("Cannot find MPS control daemon process"))
}

/// Needs nothing but the pipe directory, so it also works in a client's container.
fn front_end() -> io::Result<()> {
    connect()?;
    for line in io::stdin().lines() {
        let (line, mut socket) = (line?, connect()?);
        writeln!(socket, "{line}")?;
        io::copy(&mut socket, &mut io::stdout())?;
    }
    Ok(())
}

fn run_in_background(options: &[&str]) -> io::Result<()> {
    let mut daemon = Command::new(std::env::current_exe()?);
    let logs =
        PathBuf::from(std::env::var_os("CUDA_MPS_LOG_DIRECTORY").unwrap_or("/var/log/nvidia-mps".into()));
    let log = File::options().create(true).append(true).open(logs.join("control.log"));
    let log = log.map_or(Stdio::null(), Stdio::from);
    let mut daemon = daemon.arg("-f").args(options).stdout(log).stderr(Stdio::null()).spawn()?;
    loop {
        std::thread::sleep(POLL / 20);
        match daemon.try_wait()? {
            Some(_) => return Err(io::Error::other("the daemon did not start; run it with -f to see why")),
            None if connect().is_ok() => return Ok(()),
            None => {}
        }
    }
}

fn run_in_foreground() -> io::Result<()> {
    let faults = || View::now().map(|view| view.state.mps.clone());
    let at_start = faults().unwrap_or_default();
    if let Some(message) = at_start.refusal {
        return Err(io::Error::other(message));
    }
    let (directory, socket) = (pipe_directory(), pipe_directory().join("control"));
    let lock = File::create(directory.join("control_lock")).map_err(|_| {
        io::Error::other(format!("Cannot access CUDA_MPS_PIPE_DIRECTORY={}", directory.display()))
    })?;
    lock.try_lock().map_err(|_| io::Error::other("An instance of this daemon is already running"))?;
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
    fs::write(directory.join("nvidia-cuda-mps-control.pid"), std::process::id().to_string())?;
    log("Control", &format!("Starting control daemon using socket {}", socket.display()));

    std::thread::spawn(move || {
        while faults().is_none_or(|now| now.crashes == at_start.crashes) {
            std::thread::sleep(POLL);
        }
        log("Control", "Internal error");
        std::process::exit(1);
    });
    let mut daemon = Daemon::new();
    for mut client in listener.incoming().flatten() {
        let mut line = String::new();
        client.set_read_timeout(Some(50 * POLL))?;
        let _ = BufReader::new(&client).read_line(&mut line);
        if let Some(server) = line.trim_end().strip_prefix('\0') {
            log("Control", &format!("NEW SERVER {server}: Ready"));
        } else if !line.is_empty() {
            log("Control", "NEW UI");
            log("Control", &format!("Cmd:{}", line.trim_end()));
            let Some(answer) = daemon.answer(&line) else { break };
            let _ = answer.lines().try_for_each(|line| writeln!(client, "{line}"));
            log("Control", "UI closed");
        }
    }
    log("Control", "Exit with status 0");
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let knows_multi_user =
        || View::now().is_some_and(|view| view.version.as_str() >= FIRST_MULTI_USER_BRANCH);
    let result = match arguments[..] {
        ["-h" | "--help"] => writeln!(io::stdout(), "CUDA MPS Control for Linux/Unix, simulated."),
        ["-f"] => run_in_foreground(),
        ["-d"] => run_in_background(&[]),
        ["-f", "-M"] if knows_multi_user() => run_in_foreground(),
        ["-d", "-M"] if knows_multi_user() => run_in_background(&["-M"]),
        // As with the real one, options that it doesn't know make it a front end.
        _ => front_end(),
    };
    result.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
