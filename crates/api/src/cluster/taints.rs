//! The device taints of faults.

use k8s_openapi::api::resource::v1::{DeviceTaint, DeviceToleration};

use super::DriverName;

/// What follows the driver's name in the key of a fault's taint.
pub const FAULT_KINDS: [&str; 4] = ["xid", "gpu-lost", "hung", "unknown-fault"];

/// Whether this driver added the taint because of a fault.
pub fn is_about_health(driver: DriverName, taint: &DeviceTaint) -> bool {
    taint.key.split_once('/').is_some_and(|(domain, kind)| domain == driver.0 && FAULT_KINDS.contains(&kind))
}

pub fn tolerates(toleration: &DeviceToleration, taint: &DeviceTaint) -> bool {
    let allows = |wanted: &Option<String>, actual: &str| {
        wanted.as_ref().is_none_or(|it| it.is_empty() || it == actual)
    };
    let has_value =
        toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    allows(&toleration.key, &taint.key)
        && allows(&toleration.effect, &taint.effect)
        && (has_value || toleration.operator.as_deref() == Some("Exists"))
}
