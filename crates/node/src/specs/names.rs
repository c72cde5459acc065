//! The CDI kinds, file names and device IDs of a driver's specs. Their formats match the Go driver's.

use model::DriverName;
use model::record::HeldDevice;

/// The name suffix of the CDI device that has only a GPU's `nvidia<minor>` node, for on-demand partitions.
pub const PARENT: &str = "-parent";

pub fn base_kind(driver: DriverName) -> String {
    format!("k8s.{driver}/device")
}

pub fn claim_kind(driver: DriverName) -> String {
    format!("k8s.{driver}/claim")
}

pub fn base_file(driver: DriverName) -> String {
    cdi::transient_name(&base_kind(driver), "base")
}

pub fn claim_file(driver: DriverName, uid: &str) -> String {
    cdi::transient_name(&claim_kind(driver), uid)
}

/// A held device's name in the base spec. The name starts with the GPU's UUID, so it stays the same when a reboot
/// renumbers the GPU or the partition is recreated.
pub fn in_base_spec(device: &HeldDevice) -> String {
    format!("{}{}", device.uuid, if device.on_demand().is_some() { PARENT } else { device.suffix() })
}

/// A published device's name in a claim's spec.
pub fn in_claim_spec(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// The two CDI IDs that the Go driver may have given a claim's device: the current form, and the form up to v25.8.
pub fn go_driver_ids(driver: DriverName, uid: &str, device: &str) -> [String; 2] {
    let present = cdi::qualified_name(&claim_kind(driver), &in_claim_spec(uid, device));
    [present, older_go_driver_id(driver, device)]
}

pub(super) fn older_go_driver_id(driver: DriverName, device: &str) -> String {
    cdi::qualified_name(&base_kind(driver), device)
}
