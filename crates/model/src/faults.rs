//! GPU faults as plain values, and the device taints that they cause.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use api::cluster::{FAULT_KINDS, tolerates};
use k8s_openapi::api::resource::v1::{DeviceTaint, DeviceToleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use nvidia::{Inventory, NvmlError, RecoveryAction};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::DriverName;
use crate::devices::DeviceLocation;

pub const REMAP_FAILED: u64 = 64;
pub const FELL_OFF_THE_BUS: u64 = 79;
/// The XID that is recorded for a fault which shows only in the NVIDIA driver's recovery action.
pub const RECOVERY_ACTION_CHANGED: u64 = 154;
pub const DEFAULT_XIDS: [u64; 16] = [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158];
/// The default XIDs of the first release, which clears any stored XID that is not on its list. To survive a rollback, other
/// XIDs are stored under one of these as a stand-in. The best stand-in comes first.
const FIRST_DEFAULT_XIDS: [u64; 8] = [120, 119, 140, 95, 74, 48, 79, 64];
const EFFECT: &str = "NoSchedule";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    #[serde(flatten)]
    pub location: DeviceLocation,
    /// The GPU's device name when the fault was raised.
    pub name: String,
    /// When the fault was raised, in whole seconds, which is how the API server stores a taint's time.
    pub since: Time,
    pub cause: Cause,
    /// The recovery that the driver has asked for since an XID. Once the driver stops asking for a reset, the GPU has
    /// been reset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_for: Option<RecoveryAction>,
    /// A later release's fields, which survive a rollback.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Cause {
    Xid {
        /// The stored XID, which may be a stand-in. Use [`Cause::xid`] to get the real XID.
        code: u64,
        /// The real XID, if `code` is a stand-in.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reported_code: Option<u64>,
        /// Identifies the load of the kernel module that reported the XID.
        driver_load: String,
        /// The GPU's entries in the `repaired` annotation when the XID was raised. They refer to earlier faults.
        earlier_repairs: Vec<String>,
    },
    /// The GPU is lost. The string is NVML's error.
    Lost(String),
    Hung,
    /// A cause that a later release wrote. After a rollback it still counts as a fault, and is stored unchanged.
    #[serde(untagged)]
    Unknown(LaterCause),
}

/// A well-formed cause with a name that this release does not know. A malformed cause is damage instead, because
/// nothing would ever clear it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct LaterCause(Value);

impl TryFrom<Value> for LaterCause {
    type Error = &'static str;

    fn try_from(cause: Value) -> Result<Self, Self::Error> {
        let only_key =
            cause.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.keys().next());
        let name = cause.as_str().or(only_key.map(String::as_str));
        let is_later = name.is_some_and(|name| !["xid", "lost", "hung"].contains(&name));
        if is_later { Ok(Self(cause)) } else { Err("the fault's cause is malformed") }
    }
}

impl Cause {
    /// Builds the cause for an XID. `listed` are the XIDs that count as faults. An XID that would not count after a
    /// rollback is stored under a stand-in that would.
    pub fn of_xid(
        xid: u64,
        listed: &BTreeSet<u64>,
        driver_load: String,
        earlier_repairs: Vec<String>,
    ) -> Self {
        let is_later =
            DEFAULT_XIDS.contains(&xid) && !FIRST_DEFAULT_XIDS.contains(&xid) || !listed.contains(&xid);
        let stand_in = FIRST_DEFAULT_XIDS.into_iter().find(|code| is_later && listed.contains(code));
        let (code, reported_code) = stand_in.map_or((xid, None), |code| (code, Some(xid)));
        Self::Xid { code, reported_code, driver_load, earlier_repairs }
    }

    /// The part of the taint's key that follows the driver name.
    pub fn kind(&self) -> &'static str {
        let [xid, lost, hung, unknown] = FAULT_KINDS;
        match self {
            Self::Xid { .. } => xid,
            Self::Lost(_) => lost,
            Self::Hung => hung,
            Self::Unknown(_) => unknown,
        }
    }

    pub fn xid(&self) -> Option<u64> {
        if let Self::Xid { code, reported_code, .. } = self { reported_code.or(Some(*code)) } else { None }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xid { .. } => {
                let code = self.xid().unwrap_or_default();
                write!(f, "XID {code}{}", meaning(code).map(|m| format!(" ({m})")).unwrap_or_default())
            }
            Self::Lost(error) => write!(f, "the GPU is lost ({error})"),
            Self::Hung => f.write_str("calls to the GPU hang"),
            Self::Unknown(LaterCause(cause)) => {
                write!(f, "a fault that only a later release knows ({:.80})", cause.to_string())
            }
        }
    }
}

fn meaning(xid: u64) -> Option<&'static str> {
    Some(match xid {
        46 => "the GPU stopped processing",
        48 => "double-bit ECC error",
        62 => "microcontroller halt",
        REMAP_FAILED => "a row remap failed",
        74 | 144..=150 | 155 => "NVLink error",
        FELL_OFF_THE_BUS => "fell off the bus",
        95 => "uncontained ECC error",
        109 => "context switch timeout",
        110 => "security fault",
        119 => "GSP timeout",
        120 => "GSP error",
        136 => "link training failed",
        140 => "unrecovered ECC error",
        143 => "initialisation error",
        RECOVERY_ACTION_CHANGED => "the GPU needs recovery",
        156 => "resource retirement",
        158 => "fatal timeout",
        _ => return None,
    })
}

impl Fault {
    fn taint(&self, driver: DriverName) -> DeviceTaint {
        DeviceTaint {
            key: format!("{driver}/{}", self.cause.kind()),
            value: self.cause.xid().map(|code| code.to_string()),
            effect: EFFECT.into(),
            time_added: Some(self.since.clone()),
        }
    }

    /// Whether NVML says that the GPU has fallen off the bus.
    pub fn is_off_the_bus(&self) -> bool {
        matches!(&self.cause, Cause::Lost(error) if NvmlError::means_gpu_is_lost(error))
    }

    pub fn is_tolerated_by(&self, driver: DriverName, tolerations: &[DeviceToleration]) -> bool {
        tolerations.iter().any(|toleration| tolerates(toleration, &self.taint(driver)))
    }

    /// Whether the fault's GPU may still be in the node. If a complete scan lacks the GPU, the card was removed. Its
    /// fault is still stored, because the card may come back.
    pub fn concerns(&self, inventory: &Inventory) -> bool {
        inventory.lacks_devices || inventory.unlisted > 0 || inventory.gpu(&self.location.gpu).is_some()
    }
}

/// The GPUs whose health has been checked. Other GPUs are not published or prepared, since they may have failed
/// unnoticed.
#[derive(Clone, Debug, PartialEq)]
pub enum Checked {
    /// Every GPU counts as checked: the other plugin pod of a rollout checks them, or health checks are off.
    Elsewhere,
    /// The UUIDs of the checked GPUs.
    Gpus(BTreeSet<String>),
}

impl Default for Checked {
    fn default() -> Self {
        Self::Gpus(BTreeSet::new())
    }
}

impl Checked {
    pub fn covers(&self, gpu: &str) -> bool {
        if let Self::Gpus(gpus) = self { gpus.contains(gpu) } else { true }
    }
}

/// A node's faults, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    faults: Vec<Fault>,
}

impl Faults {
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Fault> {
        self.faults.iter_mut()
    }

    /// The faults of a GPU and of its partitions.
    pub fn of<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a Fault> + Clone {
        self.faults.iter().filter(move |fault| fault.location.gpu == gpu)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter()
    }

    pub fn at<'a>(&'a self, location: &'a DeviceLocation) -> impl Iterator<Item = &'a Fault> {
        self.iter().filter(|fault| fault.location.overlaps(location))
    }

    /// The taints for a location, one per key. The oldest XID wins, because later XIDs are often its consequences.
    pub fn taints(&self, driver: DriverName, location: &DeviceLocation) -> Vec<DeviceTaint> {
        let by_key: BTreeMap<_, _> = self
            .faults
            .iter()
            .rev()
            .filter(|fault| fault.location.overlaps(location))
            .map(|f| (f.cause.kind(), f))
            .collect();
        by_key.into_values().map(|fault| fault.taint(driver)).collect()
    }

    /// Records a fault, and returns whether that added or updated one.
    ///
    /// A lost GPU answers again only after a reset, so its XID 79 (fell off the bus) is merged into the `Lost` fault.
    pub fn raise(&mut self, new: Fault) -> bool {
        let is_same = |old: &&mut Fault| {
            old.location == new.location
                && old.cause.kind() == new.cause.kind()
                && old.cause.xid() == new.cause.xid()
        };
        if let Some(old) = self.faults.iter_mut().find(is_same) {
            // When an XID recurs, a reset, a driver reload or a repair since its last occurrence must no longer clear it.
            let is_updated =
                new.cause.xid().is_some() && std::mem::replace(&mut old.cause, new.cause) != old.cause;
            old.asked_for.take_if(|asked| is_updated || asked.is_a_reset());
            return is_updated;
        }
        self.faults.push(new.clone());
        if self.at(&new.location).any(Fault::is_off_the_bus) {
            self.faults.retain(|fault| {
                fault.location.gpu != new.location.gpu || fault.cause.xid() != Some(FELL_OFF_THE_BUS)
            });
        }
        self.faults.contains(&new)
    }

    /// Removes and returns the faults for which `is_over` returns true. `is_over` may modify the faults that stay.
    pub fn clear(&mut self, is_over: impl FnMut(&mut Fault) -> bool) -> Vec<Fault> {
        self.faults.extract_if(.., is_over).collect()
    }
}
