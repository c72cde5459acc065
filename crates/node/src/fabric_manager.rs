//! Calls Fabric Manager. Each call has its own child process and connection, so a restart of either side loses nothing.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use driver_volume::Root;
use nvidia::nvfm::{Call, Endpoint, Error, FabricPartition, Request};
use process::child::{self, Overdue};

use crate::host::Host;

const LIBRARIES: [&str; 2] = ["libnvfm.so.1", "libnvfm.so"];
const USUAL_SOCKET: &str = "run/nvidia-fabricmanager/socket";

#[derive(Clone)]
pub struct FabricManager {
    pub host: Host,
    /// `None` for the usual socket in the driver's root.
    pub endpoint: Option<Endpoint>,
}

impl FabricManager {
    pub fn ask(&self, request: Request) -> Result<Vec<FabricPartition>, Error> {
        let usual = || Endpoint::Socket(self.host.driver_root.join(USUAL_SOCKET));
        let call =
            Call { library: self.library()?, endpoint: self.endpoint.clone().unwrap_or_else(usual), request };
        let ask = || {
            let mut command = Command::new(process::THIS_PROGRAM);
            command.arg("fabric-manager-call").arg(serde_json::to_string(&call)?).stdin(Stdio::null());
            let output = child::run(&mut command, self.host.nvml_timeout, Overdue::Kill)?;
            // The library may print too.
            let answer = output.lines().rev().find_map(|line| serde_json::from_str(line).ok());
            answer.ok_or(std::io::Error::other("it has given no answer"))
        };
        ask().unwrap_or_else(|cause| {
            Err(Error::Failed(format!("the call to Fabric Manager has failed: {cause}")))
        })
    }

    /// The child's part. Returns the line to print.
    pub fn answer(call: &str) -> serde_json::Result<String> {
        Ok(format!("\n{}\n", serde_json::to_string(&nvidia::nvfm::answer(&serde_json::from_str(call)?))?))
    }

    fn library(&self) -> Result<PathBuf, Error> {
        let find = |root: Root| {
            let directories = self.host.search().library_directories();
            let mut paths =
                directories.iter().flat_map(|directory| LIBRARIES.map(|name| directory.join(name)));
            paths.find_map(|path| {
                Some(self.host.driver_root.join(root.resolve(path).ok()?.path().strip_prefix("/").ok()?))
            })
        };
        Root::open(&self.host.driver_root).ok().and_then(find).ok_or(Error::Failed(
            "the driver's root has no libnvfm.so; install Fabric Manager and its development package".into(),
        ))
    }
}
