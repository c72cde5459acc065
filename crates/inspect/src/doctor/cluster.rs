//! The cluster's versions, device classes and optional features.

use api::cluster::prerequisites::{CLASSES, FIRST_MINOR, FIRST_SOUND_KUBELET, minor_of};
use k8s_openapi::api::resource::v1::{Device, ResourceSliceSpec};
use semver::Version;

use super::api_server::{Access, Answer, Answers, Refusal};
use super::finding::{Finding, failed, note, ok, or_ok, unchecked};

const NO_ANSWERS: &str = "the API server could not be asked";

pub fn versions(access: &Access, node_name: &str) -> Vec<Finding> {
    match access {
        Ok(answers) => vec![api_server(answers), kubelet(answers, node_name)],
        Err(refusal @ Refusal::NoCredentials(_)) => vec![unchecked(format!("{refusal}; set --kubeconfig"))],
        Err(refusal) => vec![failed(
            format!("cannot reach the API server: {refusal}"),
            "check the credentials, and the network from here to the API server",
        )],
    }
}

fn api_server(Answers { version, slices, .. }: &Answers) -> Finding {
    let detail = format!("the API server is {}.{}", version.major, version.minor);
    match (minor_of(version), slices) {
        (Some(..FIRST_MINOR), _) => failed(detail, format!("upgrade to Kubernetes 1.{FIRST_MINOR} or later")),
        (_, Err(Refusal::NotFound(_))) => failed(
            format!("{detail}, but does not serve resource.k8s.io/v1"),
            "take out what turns it off in the API server's --runtime-config or --feature-gates",
        ),
        (Some(_), _) => ok(detail),
        (None, _) => unchecked(format!("{detail}, which is no version")),
    }
}

fn kubelet(answers: &Answers, node_name: &str) -> Finding {
    let text = answers.node_info().map_or("", |info| &info.kubelet_version);
    let (minor, patch) = match (&answers.node, Version::parse(text.trim_start_matches('v'))) {
        (Err(Refusal::NotFound(_)), _) => {
            return failed(
                format!("the cluster has no node {node_name}"),
                "set --node-name to this node's name",
            );
        }
        (Err(refusal), _) => return unchecked(format!("cannot read the node: {refusal}")),
        (Ok(_), Err(_)) => return unchecked("the node does not tell its kubelet's version"),
        (Ok(_), Ok(version)) => (version.minor, version.patch),
    };
    let (detail, fix) = (format!("the kubelet is {text}"), "upgrade it to 1.34.2 or later");
    match minor {
        ..FIRST_MINOR => failed(format!("{detail}, which lacks DRA v1"), fix),
        _ if (minor, patch) < FIRST_SOUND_KUBELET => {
            failed(format!("{detail}, which deadlocks after 30 idle minutes"), fix)
        }
        _ => ok(detail),
    }
}

pub fn classes(access: &Access, is_installed: bool) -> Vec<Finding> {
    let Ok(answers) = access else { return vec![unchecked(NO_ANSWERS)] };
    let finding = CLASSES.iter().zip(&answers.classes).find_map(|(name, answer)| {
        Some(match answer.as_ref().err()? {
            Refusal::NotFound(_) if is_installed => failed(
                format!("the DeviceClass {name} does not exist"),
                "run `helm upgrade`, which makes it again",
            ),
            Refusal::NotFound(_) => {
                note(format!("the DeviceClass {name} does not exist yet; the chart makes it"))
            }
            refusal => unchecked(format!(
                "cannot read the DeviceClasses: {refusal}; `kubectl gpu-dra doctor` checks them"
            )),
        })
    });
    or_ok(finding, format!("{} exist", CLASSES.join(" and ")))
}

/// Detects feature gates by dry run: with a gate off, the API server accepts a write but drops the gated fields.
pub fn features(access: &Access) -> Vec<Finding> {
    let Ok(Answers { trial_device, trial_counters, .. }) = access else { return vec![unchecked(NO_ANSWERS)] };
    let feature = |gate, trial: &Answer<ResourceSliceSpec>, is_kept: fn(&ResourceSliceSpec) -> bool, loss| {
        match trial {
            Ok(spec) if is_kept(spec) => ok(format!("{gate} is on")),
            Ok(_) => note(format!("{gate} is off, so {loss}")),
            Err(refusal) => unchecked(format!("the dry run for {gate} failed: {refusal}")),
        }
    };
    vec![
        feature(
            "DRADeviceTaints",
            trial_device,
            |spec| devices(spec).any(|device| device.taints.is_some()),
            "an unhealthy GPU is left out of the slices instead of being tainted",
        ),
        feature(
            "DRAPartitionableDevices",
            trial_counters,
            |spec| spec.shared_counters.is_some(),
            "MIG partitions can't be made on demand",
        ),
        feature(
            "DRAConsumableCapacity",
            trial_device,
            |spec| devices(spec).any(|device| device.allow_multiple_allocations.is_some()),
            "several claims can't share one device",
        ),
    ]
}

fn devices(spec: &ResourceSliceSpec) -> impl Iterator<Item = &Device> {
    spec.devices.iter().flatten()
}
