//! From a fault to a working GPU: by the administrator's reset, or by the plugin's.

mod daemons;
mod evictions;
mod observe;
mod refusals;
mod resets;

use gpu_sim::Hardware;
use serde_json::json;
use testkit::{Host, wait_for};

use crate::PROGRAM;

const RESET: &str = "--repair=reset";
const REBOOT: &str = "GpuRebootRequired";
const REPLACEMENT: &str = "GpuReplacementRequired";

/// How often each GPU has been reset.
fn resets(host: &Host) -> Vec<u32> {
    host.sim().state().unwrap().gpus.iter().map(|gpu| gpu.resets).collect()
}

pub fn ask_for_reset(host: &Host, entries: &str) {
    host.annotate(json!({"gpu.nvidia.com/reset": entries}));
}

/// A node whose driver reports no recovery action.
pub fn host_with_driver_550(gpus: u32) -> Host {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware {
        driver_version: "550.163.01".parse().unwrap(),
        ..Hardware::new("h100", gpus).unwrap()
    });
    host
}

/// Waits until a condition of the Node is true with this text in its message, or for `None`, until it is false.
#[track_caller]
fn wait_for_condition(host: &Host, kind: &str, text: Option<&str>) {
    let own = || {
        host.node()["status"]["conditions"]
            .as_array()?
            .iter()
            .find(|condition| condition["type"] == kind)
            .cloned()
    };
    wait_for(&format!("{kind} with {text:?}"), own, |condition| {
        condition.as_ref().is_some_and(|condition| {
            let has_text = condition["message"].as_str().unwrap().contains(text.unwrap_or_default());
            condition["status"] == if text.is_some() { "True" } else { "False" } && has_text
        })
    });
}
