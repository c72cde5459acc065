//! The host's container runtimes, and whether they read the plugin's specs.

use std::io;
use std::path::Path;

use k8s_openapi::api::core::v1::NodeSystemInfo;
use node::host::Runtime;
use node::host::cri::Cdi;

use super::finding::{Finding, failed, ok, unchecked};
use super::specs::USUAL_DIRECTORIES;

pub struct Runtimes {
    pub running: io::Result<Vec<Runtime>>,
    /// As the kubelet reports it, such as `containerd://1.7.24`.
    version: Option<String>,
    /// The CDI status that the kubelet's containerd reports. Without it, `enable_cdi` is read from the config files.
    answer: Option<Cdi>,
}

impl Runtimes {
    pub fn on(host_proc: &Path, info: Option<&NodeSystemInfo>, answer: Option<Cdi>) -> Self {
        let version =
            info.map(|info| info.container_runtime_version.clone()).filter(|version| !version.is_empty());
        Self { running: Runtime::running(host_proc), version, answer }
    }

    /// Returns an `Unchecked` finding if no runtime can be examined.
    pub fn obstacle(&self) -> Option<Finding> {
        match &self.running {
            Ok(running) => running
                .is_empty()
                .then(|| unchecked("neither containerd nor CRI-O is among the host's processes")),
            Err(cause) => Some(unchecked(format!("cannot read the runtime's configuration: {cause}"))),
        }
    }

    /// Checks that a runtime has CDI on and reads the plugin's specs. One is enough, since Docker runs a containerd of
    /// its own.
    pub fn cdi(&self, base_file: Option<&str>) -> Vec<Finding> {
        if let Some(Cdi::Off { cause, fix }) = &self.answer {
            return vec![failed(cause, fix)];
        }
        let each = self.running.iter().flatten().map(|runtime| self.cdi_in(runtime, base_file));
        let (fine, others): (Vec<_>, _) = each.partition(|finding| matches!(finding, Finding::Ok { .. }));
        self.obstacle().into_iter().chain(if fine.is_empty() { others } else { fine }).collect()
    }

    fn cdi_in(&self, runtime: &Runtime, base_file: Option<&str>) -> Finding {
        let Runtime { name, config, .. } = runtime;
        match self.answer.as_ref().map(|_| true).or_else(|| runtime.has_cdi_on(self.version.as_deref())) {
            Some(true) => {}
            Some(false) => {
                return failed(
                    format!("CDI is off in {name}, so pods start without their GPUs"),
                    format!(
                        "set `enable_cdi = true` in the CRI plugin's section of {config}, and restart {name}"
                    ),
                );
            }
            None => {
                return unchecked(format!(
                    "{config} does not set enable_cdi, and the version of {name} is unknown"
                ));
            }
        }
        let directories = runtime.setting("cdi_spec_dirs").unwrap_or(USUAL_DIRECTORIES.into());
        let has =
            |file: &str| directories.iter().any(|directory| runtime.sees(&Path::new(directory).join(file)));
        if base_file.is_none_or(has) {
            return ok(format!("{name} has CDI on, and reads {}", directories.join(" and ")));
        }
        failed(
            format!("{name} reads specs from {}, where the plugin's are not", directories.join(" and ")),
            format!(
                "set --cdi-root (Helm: kubeletPlugin.cdiDirectoryPath) to one of those, or change cdi_spec_dirs in {config}"
            ),
        )
    }
}
