//! The simulated `nvidia-imex-ctl`: `-q` asks for the local daemon's state, and `-N` for the links of all daemons.

mod config;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use config::Config;

fn ask(mut daemon: impl Read + Write, question: &str) -> io::Result<String> {
    let mut answer = String::new();
    writeln!(daemon, "{question}").and_then(|()| daemon.read_to_string(&mut answer))?;
    if answer.is_empty() { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(answer) }
}

fn run(arguments: &[String]) -> io::Result<String> {
    let question = if arguments.iter().any(|word| word == "-N") { "domain" } else { "state" };
    if let Some(socket) = arguments.iter().find_map(|word| word.strip_prefix("--u=")) {
        return ask(UnixStream::connect(socket)?, question);
    }
    let config = Config::read(arguments)?;
    let address = (
        config.get("IMEX_CMD_BIND_INTERFACE_IP").unwrap_or("127.0.0.1"),
        config.port("IMEX_CMD_PORT", 50005),
    );
    match config.get("IMEX_CMD_UNIX_DOMAIN_PATH") {
        Some(socket) => ask(UnixStream::connect(socket)?, question),
        None => ask(TcpStream::connect(address)?, question),
    }
}

fn main() -> ExitCode {
    run(&Vec::from_iter(std::env::args()))
        .inspect_err(|error| eprintln!("Failed to connect to the IMEX daemon: {error}"))
        .map(|answer| print!("{answer}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
