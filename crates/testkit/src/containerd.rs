//! A stand-in for containerd's CRI service.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use prost::Message;
use serde_json::Value;
use tokio::task::JoinHandle;

use crate::Host;
use crate::grpc::{frame, serve};
use crate::runtime::RUNTIME;

#[derive(Message)]
struct Version {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    version: String,
}

#[derive(Message)]
struct Status {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<()>,
}

/// Listens on a host until it is dropped.
pub struct Containerd {
    socket: PathBuf,
    serving: JoinHandle<()>,
}

impl Containerd {
    /// One at the host's path `socket` that runs this many pods, and shows `config` in its verbose status.
    pub fn start(host: &Host, socket: &str, version: &str, pods: usize, config: &Value) -> Self {
        let (path, table) = (host.path(format!("host{socket}")), host.path("host/proc/1/net/unix"));
        [&path, &table].iter().for_each(|file| std::fs::create_dir_all(file.parent().unwrap()).unwrap());
        let mut table = std::fs::File::options().create(true).append(true).open(table).unwrap();
        writeln!(table, "0000000000000000: 00000002 00000000 00010000 0001 01 24680 {socket}").unwrap();

        let version = frame(&Version { name: "containerd".into(), version: version.into() });
        let status = frame(&Status { info: [("config".into(), config.to_string())].into() });
        let answer = move |path: &str| match path.strip_prefix("/runtime.v1.RuntimeService/").unwrap() {
            "Version" => (version.clone(), true),
            "Status" => (status.clone(), true),
            _ => (frame(&Sandboxes { items: vec![(); pods] }), true),
        };
        let listener = RUNTIME.block_on(async { tokio::net::UnixListener::bind(&path) }).unwrap();
        Self { socket: path, serving: RUNTIME.spawn(serve(listener, answer)) }
    }
}

impl Drop for Containerd {
    fn drop(&mut self) {
        self.serving.abort();
        let _ = std::fs::remove_file(&self.socket);
    }
}
