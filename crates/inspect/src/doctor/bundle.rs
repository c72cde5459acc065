//! The file that a user attaches to a bug report, and that `gpu-sim create --from` replays.
//!
//! Every field is copied explicitly, so that a new field elsewhere can't leak a tenant's name into the bundle.

use std::collections::BTreeMap;

use driver_volume::{Driver, NotFound, Rejection};
use model::record::HeldDevice;
use serde_json::{Value, json};
use store::Store;

use super::api_server::{Access, Answers};
use super::finding::Report;
use crate::local::Local;

const FORMAT: u32 = 1;
/// The checks whose details go into the bundle. The details of other checks may name claims, pods, the node or the API
/// server.
const IMPERSONAL_CHECKS: [&str; 9] =
    ["driver", "nvml", "health", "device-nodes", "volume", "hook", "disk", "runtime", "kubelet"];

pub fn gather(
    local: &Local<'_>,
    found: &Result<Driver, Box<NotFound>>,
    answers: &Access,
    report: &Report,
) -> Value {
    let kernel = local.host.kernel();
    let host = answers.as_ref().ok().and_then(Answers::node_info).map(|info| {
        json!({"os": info.os_image, "kubelet": info.kubelet_version, "runtime": info.container_runtime_version})
    });
    let mut driver = driver(found);
    driver["loaded"] = kernel.module_version().into();
    json!({
        "bundleFormat": FORMAT,
        "release": env!("CARGO_PKG_VERSION"),
        "machine": std::env::consts::ARCH,
        "host": host,
        "findings": report.with_details_of(&IMPERSONAL_CHECKS),
        "driver": driver,
        "nvml": local.transcript.exchanges(),
        "kernel": kernel.files(),
        "state": {
            "maintenance": local.overrides.maintenance,
            "excluded": local.overrides.excluded,
            "faults": local.faults.as_ref().ok(),
            "volumes": local.volumes().and_then(|volumes| volumes.names().ok()),
            "claims": local.used_store.as_ref().map(claims),
        },
    })
}

fn driver(found: &Result<Driver, Box<NotFound>>) -> Value {
    let lines = |rejections: &[Rejection]| Vec::from_iter(rejections.iter().map(ToString::to_string));
    match found {
        Ok(driver) => {
            let paths = driver.manifest().items.into_keys();
            let files = BTreeMap::from_iter(
                paths.map(|path| (path.clone(), driver.source_of(&path).map(|it| it.to_string_lossy()))),
            );
            json!({"installed": driver.version().to_string(), "files": files, "leftOut": lines(driver.left_out())})
        }
        Err(not_found) => {
            json!({"installed": not_found.other_version.as_ref().map(ToString::to_string), "tried": lines(&not_found.tried)})
        }
    }
}

fn claims(store: &Store) -> Vec<Value> {
    let claim = |uid: &String| match store.claims.read_as_stored(uid) {
        Ok(Some(record)) => json!({
            "uid": uid,
            "bootID": record.boot_id,
            "pods": record.pods.len(),
            "releaseIsPending": store.pending_releases.contains(uid),
            "salvaged": record.salvaged,
            "withheld": record.withheld,
            "devices": Vec::from_iter(record.devices.iter().map(device)),
        }),
        Ok(None) | Err(_) => json!({"uid": uid, "unreadable": true}),
    };
    store.claims.uids().unwrap_or_default().iter().map(claim).collect()
}

fn device(device: &HeldDevice) -> Value {
    json!({
        "name": device.name,
        "gpu": device.uuid,
        "adminAccess": device.admin_access,
        "isShare": device.share_id.is_some(),
        "placement": device.kind.partition().map(|partition| partition.placement),
        "onDemand": device.on_demand().map(|(_, on_demand)| &on_demand.stage),
        "timeSlice": device.time_slice,
        "mpsDaemon": device.mps.as_ref().map(|mps| &mps.daemon),
    })
}
