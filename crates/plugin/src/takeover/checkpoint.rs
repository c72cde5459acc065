//! The parts of the Go driver's `checkpoint.json` that a takeover needs, from v25.3 on.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::ResourceClaimStatus;
use kubelet_plugin::ClaimRef;
use nvidia::{ComputeMode, TimeSlice};
use serde::Deserialize;
use serde_json::Value;
use store::GpuSettings;

/// The file's checksums are not verified: they cover Go's own serialisation, which differs between releases.
#[derive(Default)]
pub struct Checkpoint {
    pub boot_id: Option<String>,
    /// The claims by UID. A claim that can't be parsed does not affect the others.
    pub claims: BTreeMap<String, Result<Claim, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub status: ResourceClaimStatus,
    /// `None` if the prepare did not finish.
    prepared_devices: Option<Vec<Group>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Group {
    devices: Option<Vec<Entry>>,
    config_state: ConfigState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigState {
    #[serde(rename = "mpsControlDaemonID")]
    mps_daemon: String,
    /// `None` in checkpoints of older Go driver releases.
    #[serde(rename = "timeSliceApplied")]
    has_time_slice: Option<bool>,
}

#[derive(Deserialize)]
struct Entry {
    gpu: Option<Prepared>,
    mig: Option<Prepared>,
    vfio: Option<Prepared>,
}

#[derive(Deserialize)]
pub struct Prepared {
    #[serde(alias = "concrete")]
    pub info: Identity,
    pub device: KubeletDevice,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// The GPU's UUID. For a MIG device, Go driver releases up to v25.8 store the partition's UUID here.
    pub uuid: Option<String>,
    #[serde(rename = "parentUUID")]
    pub parent_uuid: Option<String>,
    #[serde(rename = "pciBusID")]
    pub pci_address: Option<String>,
}

#[derive(Deserialize)]
pub struct KubeletDevice {
    #[serde(rename = "DeviceName")]
    name: String,
    #[serde(rename = "CDIDeviceIDs")]
    pub cdi_ids: Option<Vec<String>>,
}

impl Checkpoint {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versions {
            v1: Option<Version>,
            v2: Option<Version>,
        }
        #[derive(Deserialize)]
        struct Version {
            #[serde(rename = "preparedClaims")]
            claims: Option<BTreeMap<String, Value>>,
            #[serde(rename = "nodeBootID")]
            boot_id: Option<String>,
        }
        let Versions { v1, v2 } = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        let Version { claims, boot_id } = v2.or(v1).ok_or("it has neither v1 nor v2")?;
        let claim = |(uid, claim): (String, Value)| {
            // Validate the UID, since it becomes a file name.
            let checked = ClaimRef::new("any", "any", &uid).map_err(|error| error.to_string());
            (uid, checked.and_then(|_| serde_json::from_value(claim).map_err(|error| error.to_string())))
        };
        Ok(Self {
            boot_id: boot_id.filter(|id| !id.is_empty()),
            claims: claims.into_iter().flatten().map(claim).collect(),
        })
    }
}

impl Claim {
    pub fn prepared(&self, device: &str) -> Option<&Prepared> {
        let all = self.entries().flat_map(|entry| [&entry.gpu, &entry.mig, &entry.vfio]);
        all.flatten().find(|prepared| prepared.device.name == device)
    }

    pub fn is_finished(&self) -> bool {
        self.entries().next().is_some()
    }

    pub fn uses_mps(&self) -> bool {
        self.prepared_devices.iter().flatten().any(|group| !group.config_state.mps_daemon.is_empty())
    }

    /// Returns the settings that the Go driver would have restored on a whole GPU when the claim ended.
    pub fn settings_to_restore(&self, device: &str) -> GpuSettings {
        let has_it = |entry: &Entry| entry.gpu.as_ref().is_some_and(|gpu| gpu.device.name == device);
        let group =
            self.prepared_devices.iter().flatten().find(|group| group.devices.iter().flatten().any(has_it));
        let Some(Group { config_state, .. }) = group else { return GpuSettings::default() };
        let configs =
            self.status.allocation.iter().flat_map(|a| &a.devices).flat_map(|d| &d.config).flatten();
        let asks_for_one = configs
            .flat_map(|config| &config.opaque)
            .any(|opaque| opaque.parameters.0["sharing"]["strategy"] == "TimeSlicing");
        GpuSettings {
            time_slice: config_state.has_time_slice.unwrap_or(asks_for_one).then_some(TimeSlice::Default),
            compute_mode: (!config_state.mps_daemon.is_empty()).then_some(ComputeMode::Default),
        }
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.prepared_devices.iter().flatten().flat_map(|group| group.devices.iter().flatten())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn one_bad_claim_costs_no_other_and_no_uid_is_a_path(uid in "[a./-]{0,4}", devices in "[\\[\\]{}0nul\"]{0,6}") {
            let devices: Value = serde_json::from_str(&devices).unwrap_or(devices.into());
            let claims = json!({"good": {"name": "c"}, uid: {"preparedDevices": devices}});
            let parsed = Checkpoint::parse(json!({"v1": {}, "v2": {"preparedClaims": claims}}).to_string().as_bytes()).unwrap();
            prop_assert_eq!(parsed.claims["good"].as_ref().map(|claim| claim.name.as_str()), Ok("c"));
            prop_assert!(parsed.claims.iter().all(|(uid, claim)| claim.is_err() || !uid.contains(['/', '.'])));
        }
    }
}
