//! A running plugin.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::Kubelet;
use crate::files::names_in;
use crate::wait::{wait_for, wait_until};

/// A plugin process, which is killed when this is dropped.
pub struct Plugin {
    process: Child,
    log: PathBuf,
    registry: PathBuf,
    earlier_sockets: Vec<String>,
    socket: PathBuf,
}

impl Plugin {
    /// Starts any of the programs, with its log in the directory `logs`.
    pub fn launch(command: &mut Command, logs: &Path, registry: &Path) -> Self {
        let earlier_sockets = names_in(registry);
        let (_, log) = tempfile::Builder::new().suffix(".log").tempfile_in(logs).unwrap().keep().unwrap();
        let process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Self { process, log, registry: registry.into(), earlier_sockets, socket: PathBuf::new() }
    }

    /// Waits until the kubelet could register it.
    pub fn wait_for_socket(&mut self) {
        let new_socket = || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the plugin has exited");
            let new =
                names_in(&self.registry).into_iter().find(|name| !self.earlier_sockets.contains(name))?;
            Some(self.registry.join(new))
                .filter(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok())
        };
        self.socket = wait_for("the registration socket", new_socket, Option::is_some).unwrap();
    }

    /// The port that it chose for `probes` or `metrics`.
    pub fn port(&self, service: &str) -> u16 {
        let opening = format!("serving {service} port=");
        let port = |log: String| log.split(&opening).nth(1)?.split_once('\n')?.0.parse().ok();
        wait_for(&opening, || port(self.log()), Option::is_some).unwrap()
    }

    /// Its answer to an HTTP request, with the head. It needs `--http-endpoint=127.0.0.1:0`.
    pub fn get(&self, path: &str) -> String {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", self.port("metrics"))).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }

    /// Waits until its metrics have this line.
    #[track_caller]
    pub fn wait_for_metric(&self, line: &str) {
        wait_for(line, || self.get("/metrics"), |metrics| metrics.lines().any(|found| found == line));
    }

    /// Does the kubelet's handshake.
    pub fn register(&self) -> Kubelet {
        Kubelet::register(&self.socket)
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits for a text in its log, and returns the log.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || self.log(), |log| log.contains(text))
    }

    /// Runs `action` while the plugin is stopped, so that the plugin sees only the result.
    pub fn while_stopped(&self, action: impl FnOnce()) {
        let process = rustix::process::Pid::from_child(&self.process);
        rustix::process::kill_process(process, rustix::process::Signal::STOP).unwrap();
        action();
        rustix::process::kill_process(process, rustix::process::Signal::CONT).unwrap();
    }

    /// Stops it as the kubelet does, and checks that it ends well.
    pub fn terminate(mut self) {
        let process = rustix::process::Pid::from_child(&self.process);
        rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
        wait_until("the plugin's exit", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the plugin's log:\n{}", self.log());
        }
    }
}
