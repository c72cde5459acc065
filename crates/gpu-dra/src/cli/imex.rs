//! Flags of `gpu-dra imex-daemon`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use process::Fatal;

use super::logging::Logging;
use super::places::ImexDirectory;
use super::values::absolute;

#[derive(Args)]
pub struct ImexOptions {
    #[command(flatten)]
    directory: ImexDirectory,
    /// The address at which the other nodes reach this daemon
    #[arg(long, env = "POD_IP", value_name = "ADDRESS")]
    pod_ip: IpAddr,
    /// The pod's UID, by which the plugin tells this daemon from another
    #[arg(long, env = "POD_UID", default_value = "", value_name = "UID")]
    pod_uid: String,
    /// Holds tls.key, tls.crt and ca.crt, for mutual TLS between the daemons
    #[arg(long, env = "IMEX_TLS_DIRECTORY", value_name = "DIR", value_parser = absolute)]
    imex_tls_directory: Option<PathBuf>,
    /// The name that the certificate is for
    #[arg(long, env = "IMEX_TLS_NAME", default_value = "gpu-dra-imex", value_name = "NAME")]
    imex_tls_name: String,
    #[command(flatten)]
    logging: Logging,
}

impl ImexOptions {
    pub fn run(self) -> Result<(), Fatal> {
        self.logging.start();
        let tls = self.imex_tls_directory.map(|directory| imex::Tls { directory, name: self.imex_tls_name });
        imex::supervise(imex::Settings {
            directory: self.directory.open(),
            address: self.pod_ip,
            pod_uid: self.pod_uid,
            tls,
        })
    }
}
