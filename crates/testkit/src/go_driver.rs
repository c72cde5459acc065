//! The files that the Go driver leaves on a node.

use std::path::Path;

use serde_json::{Value, json};

/// One claim for one device, as the Go driver has prepared it.
#[derive(Clone)]
pub struct GoClaim {
    /// The claim's UID.
    pub uid: String,
    /// What the kubelet was given.
    pub cdi_id: String,
    /// Its entry in the checkpoint.
    pub entry: Value,
}

impl GoClaim {
    /// A whole GPU.
    pub fn gpu(uid: &str, device: &str, uuid: &str) -> Self {
        Self::new(uid, device, "gpu", json!({"info": {"uuid": uuid}}))
    }

    /// A partition. The Go driver may note the parent's UUID as the partition's, too.
    pub fn mig(uid: &str, device: &str, parent: &str) -> Self {
        Self::new(
            uid,
            device,
            "mig",
            json!({"concrete": {"giId": 13, "ciId": 0, "migUUID": parent, "parentUUID": parent}}),
        )
    }

    /// A GPU that is passed through.
    pub fn vfio(uid: &str, device: &str, address: &str) -> Self {
        Self::new(
            uid,
            device,
            "vfio",
            json!({"info": {"uuid": "8533fd84-02c8-5350-bd10-3cf08fc7bcd0", "pciBusID": address}}),
        )
    }

    fn new(uid: &str, device: &str, kind: &str, mut prepared: Value) -> Self {
        let cdi_id = format!("k8s.gpu.nvidia.com/claim={uid}-{device}");
        prepared["device"] = json!({"Requests": ["gpu"], "PoolName": crate::NODE, "DeviceName": device, "CDIDeviceIDs": [cdi_id]});
        let mut devices = json!([{"gpu": null, "mig": null}]);
        devices[0][kind] = prepared;
        let entry = json!({
            "checkpointState": "PrepareCompleted",
            "status": {"allocation": {"devices": {"results": [crate::result("gpu", device)]}}},
            "preparedDevices": [{"devices": devices, "configState": {}}],
        });
        Self { uid: uid.into(), cdi_id, entry }
    }
}

/// Its state on one node.
pub struct GoDriver {
    boot_id: String,
    claims: Vec<GoClaim>,
}

impl GoDriver {
    /// With these claims, prepared in this boot.
    pub fn new(boot_id: String, claims: &[&GoClaim]) -> Self {
        Self { boot_id, claims: claims.iter().copied().cloned().collect() }
    }

    /// Writes the checkpoint, and for each claim a spec that only sets `PREPARED_BY`.
    pub fn write(&self, plugin_directory: &Path, cdi_directory: &Path) {
        let claims: Value =
            self.claims.iter().map(|claim| (claim.uid.clone(), claim.entry.clone())).collect();
        let v2 = json!({"checksum": 1, "preparedClaims": claims, "nodeBootID": self.boot_id});
        crate::write(
            plugin_directory.join("checkpoint.json"),
            json!({"checksum": 1, "v1": {}, "v2": v2}).to_string(),
        );
        for GoClaim { uid, cdi_id, .. } in &self.claims {
            let (kind, name) = cdi_id.split_once('=').unwrap();
            let spec = format!(
                "cdiVersion: 0.5.0\nkind: {kind}\ndevices:\n- name: {name}\n  containerEdits: {{env: [PREPARED_BY=go]}}\n"
            );
            crate::write(cdi_directory.join(format!("k8s.gpu.nvidia.com-claim_{uid}.yaml")), spec);
        }
    }
}
