//! The daemon's files: its configuration, its list of peers, and the hosts file that resolves that list.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use model::domains::Clique;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use crate::request::{DaemonSpec, Request};

/// The address of an empty slot. A name without an address would be looked up in the cluster's DNS again and again.
const NOWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
const FIXED_SETTINGS: &str = "DAEMONIZE=0
LOG_LEVEL=4
LOG_FILE_NAME=
LOG_USE_SYSLOG=0
SERVER_PORT=50000
IMEX_CMD_ENABLED=1
IMEX_CMD_PORT=50005
IMEX_WAIT_FOR_QUORUM=RECOVERY
IMEX_NODE_DISCONNECTED_GRACE_TIME=-1
";
const TLS_FILES: [(&str, &str); 3] = [("KEY", "tls.key"), ("CERT", "tls.crt"), ("CERT_AUTH", "ca.crt")];

/// Mutual TLS between the daemons.
pub struct Tls {
    /// It has `tls.key`, `tls.crt` and `ca.crt`.
    pub directory: PathBuf,
    /// The name that every daemon's certificate is for.
    pub name: String,
}

impl Tls {
    /// The files' content, to notice a renewal.
    pub(crate) fn read(&self) -> Vec<u8> {
        TLS_FILES.iter().flat_map(|(_, name)| fs::read(self.directory.join(name))).flatten().collect()
    }

    fn settings(&self) -> String {
        let mut text = format!(
            "IMEX_ENABLE_AUTH_ENCRYPTION=1\nIMEX_AUTH_ENCRYPTION_MODE=SSL_TLS\nIMEX_AUTH_SOURCE=FILE\n\
             IMEX_SECURITY_TARGET_OVERRIDE={}\n",
            self.name
        );
        for (side, (key, name)) in
            ["SERVER", "CLIENT"].into_iter().flat_map(|side| TLS_FILES.map(|file| (side, file)))
        {
            text += &format!("IMEX_{side}_{key}={}\n", self.directory.join(name).display());
        }
        text
    }
}

pub struct Files {
    pub directory: PathBuf,
    /// This pod's address.
    pub address: IpAddr,
    pub tls: Option<Tls>,
}

impl Files {
    pub fn config(&self) -> PathBuf {
        self.directory.join("imex.cfg")
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.join("control.sock")
    }

    /// Gives this process a mount namespace in which the hosts file is `/etc/hosts`. Call it before any thread starts.
    pub fn mount_hosts(&self) -> io::Result<()> {
        File::create(self.hosts())?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        Ok(mount_bind(self.hosts(), "/etc/hosts")?)
    }

    /// Writes the files that the daemon reads only when it starts.
    pub fn write_config(&self, DaemonSpec { clique, size, .. }: &DaemonSpec) -> io::Result<()> {
        let (nodes, address) = (self.directory.join("nodes.cfg"), self.address);
        fs::write(&nodes, String::from_iter((0..*size).map(|slot| Clique::host_name(clique, slot) + "\n")))?;
        let own = format!(
            "BIND_INTERFACE_IP={address}\nIMEX_CMD_BIND_INTERFACE_IP={address}\nIMEX_CMD_UNIX_DOMAIN_PATH={}\n\
             IMEX_NODE_CONFIG_FILE={}\nSTATS_FILE_NAME={}\n",
            self.socket().display(),
            nodes.display(),
            self.directory.join("stats.log").display(),
        );
        let tls = self.tls.as_ref().map(Tls::settings).unwrap_or_default();
        fs::write(self.config(), [FIXED_SETTINGS, &own, &tls].concat())
    }

    /// The file is mounted, so it is overwritten in place. Its lines have a fixed width, so no name is ever missing.
    pub fn write_hosts(&self, Request { daemon, peers, .. }: &Request) -> io::Result<()> {
        let address_of =
            |slot| match peers.iter().find(|(own, _)| *own == slot).and_then(|(_, peer)| peer.address) {
                _ if slot == daemon.slot => self.address,
                // The controller has not yet noticed that this pod has got a former peer's address.
                other => other.filter(|other| *other != self.address).unwrap_or(NOWHERE),
            };
        let line = |slot| format!("{:45} {}\n", address_of(slot), Clique::host_name(&daemon.clique, slot));
        let text =
            String::from_iter(["127.0.0.1 localhost\n".into()].into_iter().chain((0..daemon.size).map(line)));
        let file = File::options().write(true).open(self.hosts())?;
        file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64))
    }

    fn hosts(&self) -> PathBuf {
        self.directory.join("hosts")
    }
}
