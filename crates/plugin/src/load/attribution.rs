//! Splits a GPU's load by device, claim and pod.

use std::collections::BTreeMap;
use std::path::Path;

use model::devices::{Allocatable, Kind, gpu_name};
use model::record::Record;
use node::NodeSnapshot;
use node::host::pod_of;
use nvidia::{GpuUsage, Memory, ProcessUsage};

/// One whole GPU or partition.
pub struct Measured<'a> {
    pub name: String,
    pub uuid: &'a str,
    pub memory: Option<Memory>,
    pub utilization: Option<f64>,
    pub processes: Vec<&'a ProcessUsage>,
    /// NVML reports no utilization in MIG mode, so there any process counts as work.
    pub is_working: Option<bool>,
}

/// What one claim uses of one device.
pub struct ClaimLoad<'a> {
    pub record: &'a Record,
    /// The memory of each pod's processes, in the order of the record's pods.
    pub pod_bytes: Vec<u64>,
    /// The claim's share of the device's memory, if it has only a share.
    pub share_bytes: Option<u64>,
}

impl ClaimLoad<'_> {
    /// How much more memory than its share the claim uses. `None` if the claim has no share.
    pub fn excess_bytes(&self) -> Option<u64> {
        Some(self.pod_bytes.iter().sum::<u64>().saturating_sub(self.share_bytes?))
    }
}

impl Measured<'_> {
    /// The load of each of these claims that holds this device.
    pub fn claims<'r>(&self, records: &'r [Record], host_proc: &Path) -> Vec<ClaimLoad<'r>> {
        let mut by_pod = BTreeMap::<_, u64>::new();
        for process in &self.processes {
            if let Some(pod) = pod_of(&host_proc.join(process.pid.to_string())) {
                *by_pod.entry(pod).or_default() += process.used_bytes.unwrap_or(0);
            }
        }
        let load = |record: &'r Record| {
            let held = record.owned().find(|held| held.own_uuid() == Some(self.uuid))?;
            Some(ClaimLoad {
                record,
                pod_bytes: record.pods.iter().map(|pod| by_pod.get(&pod.uid).copied().unwrap_or(0)).collect(),
                share_bytes: held
                    .share
                    .as_ref()
                    .and_then(|share| share.memory_mib)
                    .map(|mib| mib.get() << 20),
            })
        };
        records.iter().filter_map(load).collect()
    }
}

pub fn devices_of<'a>(usage: &'a GpuUsage, node: &NodeSnapshot) -> Vec<Measured<'a>> {
    let Some(gpu) = node.inventory.gpu(&usage.uuid) else { return Vec::new() };
    let processes = usage.processes.iter().flatten();
    let whole = Measured {
        name: gpu_name(gpu),
        uuid: &usage.uuid,
        memory: usage.memory,
        utilization: usage.utilization.map(|busy| f64::from(busy.compute_percent) / 100.0),
        processes: processes.clone().collect(),
        is_working: usage
            .utilization
            .map(|busy| busy.compute_percent > 0)
            .or(usage.processes.as_ref().map(|all| !all.is_empty())),
    };
    let partitions = usage.partitions.iter().filter_map(|measured| {
        let partition = gpu.partitions.iter().find(|partition| partition.compute.uuid == measured.uuid)?;
        let is_on_it = |process: &&ProcessUsage| {
            (process.instance_id, process.compute_id)
                == (Some(measured.instance_id), Some(measured.compute_id))
        };
        Some(Measured {
            name: Allocatable { gpu, kind: Kind::Existing(partition) }.name(),
            uuid: &measured.uuid,
            memory: measured.memory,
            utilization: None,
            processes: processes.clone().filter(is_on_it).collect(),
            is_working: usage.processes.as_ref().map(|all| all.iter().any(|process| is_on_it(&process))),
        })
    });
    std::iter::once(whole).chain(partitions).collect()
}
