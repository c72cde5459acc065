//! The control daemon's commands, answered as by drivers 535 and 550: a bad value is dropped in silence.

use std::collections::BTreeMap;
use std::process::{Child, Command};

use crate::common::log;

pub struct Daemon {
    thread_percentage: f32,
    /// In MiB, by device ordinal.
    memory_limits: BTreeMap<u32, u64>,
    server: Option<Child>,
}

impl Daemon {
    pub fn new() -> Self {
        Self { thread_percentage: 100.0, memory_limits: BTreeMap::new(), server: None }
    }

    /// `None` once it has quit.
    pub fn answer(&mut self, line: &str) -> Option<String> {
        self.server.take_if(|server| !matches!(server.try_wait(), Ok(None)));
        let server = self.server.as_ref().map(|server| server.id().to_string());
        let is_server = |pid: &str| server.as_deref() == Some(pid);
        Some(match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => String::new(),
            ["get_default_active_thread_percentage"] => format!("{:.1}", self.thread_percentage),
            ["set_default_active_thread_percentage", value] => {
                let valid = value.parse().ok().filter(|value| *value > 0.0 && *value <= 100.0);
                self.thread_percentage = valid.unwrap_or(self.thread_percentage);
                format!("{:.1}", self.thread_percentage)
            }
            ["get_default_device_pinned_mem_limit", device] => {
                match device.parse().ok().and_then(|device| self.memory_limits.get(&device)) {
                    Some(mib @ 1024..) => format!("{}G", mib >> 10),
                    Some(mib) => format!("{mib}M"),
                    None => String::new(),
                }
            }
            ["set_default_device_pinned_mem_limit", device, value] => {
                match device.parse() {
                    Ok(ordinal) => self.memory_limits.extend(mebibytes(value).map(|mib| (ordinal, mib))),
                    // Such as a UUID. The real daemon does this too.
                    Err(_) => drop(self.memory_limits.remove(&0)),
                }
                String::new()
            }
            ["get_server_list"] => server.unwrap_or_default(),
            ["start_server", "-uid", _] if server.is_some() => String::new(),
            ["start_server", "-uid", user] => self.start_server(user),
            ["start_server", ..] => "A user id (UID) is required to start a new server".into(),
            ["shutdown_server", pid] | ["shutdown_server", pid, "-f"] if is_server(pid) => {
                self.stop_server();
                String::new()
            }
            ["get_server_status", pid] if is_server(pid) => "ACTIVE".into(),
            ["get_client_list", pid] if is_server(pid) => String::new(),
            ["shutdown_server" | "get_server_status" | "get_client_list", pid, ..] => {
                format!("Server {pid} not found")
            }
            ["ps"] => server.map_or("Server not found".into(), |_| String::new()),
            ["quit"] | ["quit", "-t", _] => {
                self.stop_server();
                return None;
            }
            [unknown, ..] => format!("Unknown command \"{unknown}\""),
        })
    }

    fn start_server(&mut self, user: &str) -> String {
        match Command::new("nvidia-cuda-mps-server").spawn() {
            Ok(server) => self.server = Some(server),
            Err(cause) => log("Control", &format!("Failed to start server using uid {user}. {cause}")),
        }
        String::new()
    }

    fn stop_server(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}

fn mebibytes(value: &str) -> Option<u64> {
    match value.strip_suffix('G') {
        Some(gibibytes) => gibibytes.parse::<u64>().ok()?.checked_mul(1024),
        None => value.strip_suffix('M')?.parse().ok(),
    }
}
