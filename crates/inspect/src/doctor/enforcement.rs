//! Checks that the kernel has the device rules that the operator has asked for.

use device_cgroup::{Hierarchy, Mode, Rules};

use super::finding::{Finding, failed, ok, unchecked};
use super::settings::Settings;

const FIX: &str =
    "read the Node's Events; the plugin needs a minute after its start, and cgroup v2 or hybrid cgroups";

pub fn check(settings: &Settings) -> Vec<Finding> {
    let Some(wanted) = settings.enforcement else { return vec![ok("it is off")] };
    let name = |mode| if mode == Mode::Enforce { "enforce" } else { "audit" };
    let own = Hierarchy::find(&settings.installation.host.host_root)
        .map_err(device_cgroup::Error::from)
        .and_then(|hierarchy| hierarchy.cgroup_of(std::process::id()));
    let rules = match own {
        Ok(Some(own)) if own.path().to_string_lossy().contains("kubepods") => Rules::governing(&own),
        Ok(_) => return vec![unchecked("the rules show only from inside a pod; run this in the plugin's")],
        Err(cause) => Err(cause),
    };
    vec![match rules.map(|rules| rules.map(|rules| rules.mode())) {
        Ok(Some(mode)) if mode == wanted => ok(format!("the kernel has the rules for {}", name(mode))),
        Ok(Some(mode)) => {
            failed(format!("the kernel has the rules for {}, not for {}", name(mode), name(wanted)), FIX)
        }
        Ok(None) => failed(format!("the mode is {}, but the kernel has no rules", name(wanted)), FIX),
        Err(cause) => failed(format!("the mode is {}, but {cause}", name(wanted)), FIX),
    }]
}
