//! Plans a claim's MPS daemons and limits from its configs and shares, without touching the node.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use api::{MemoryLimit, MpsConfig};
use driver_volume::DriverVersion;
use model::devices::MpsForShares;
use model::hash::checksum;
use model::plan::Draft;
use model::record::{HeldDevice, HeldMps};
use nvidia::Inventory;

use crate::context::Policy;
use crate::effects::share::{Fraction, fraction_of};

/// Before this driver version, a process sees only one MIG partition, and an MPS server is one process.
const FIRST_WITH_SEVERAL_PARTITIONS: u32 = 570;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Limit(#[from] api::LimitError),
    #[error(
        "sharing.strategy is MPS, which is off on this node; set the Helm value mps.enabled=true, or use TimeSlicing"
    )]
    MpsIsOff,
    #[error(
        "sharing.mpsConfig.multiUser is true, which needs compute capability 7.0, and {0} has less; remove it, and run all clients as one user"
    )]
    NoMultiUser(String),
    #[error(
        "request {0:?} has shares of several devices under MPS, and a container can use only one daemon; ask for one share, or for whole devices"
    )]
    SeveralDaemons(String),
    #[error(
        "one MPS daemon for {0} and other devices needs driver {FIRST_WITH_SEVERAL_PARTITIONS} or later, since one is a MIG partition; upgrade the driver, or give each partition a claim of its own"
    )]
    SeveralPartitions(String),
    #[error("{0}")]
    Directory(String),
}

/// One device that is to run under MPS.
struct Client<'a> {
    at: usize,
    config: Option<(usize, &'a MpsConfig)>,
    share: Option<Fraction>,
}

pub struct Planner<'a> {
    pub policy: Policy,
    pub daemons: &'a mps::Directory,
}

impl Planner<'_> {
    pub fn plan(
        &self,
        Draft { devices, results, configs, inventory, .. }: &mut Draft<'_>,
    ) -> Result<(), Refusal> {
        let mut clients = Vec::new();
        for (at, (device, result)) in devices.iter().zip(*results).enumerate() {
            // Admin access must not change a device, since another claim may own it.
            let Some(gpu) = inventory.gpu(&device.uuid).filter(|_| !device.admin_access) else { continue };
            let config = configs[at].and_then(|entry| Some((entry.index, entry.config.mps()?)));
            let share = fraction_of(self.policy, device, result, gpu);
            if config.is_some() || share.is_some() && self.policy.mps_for_shares != MpsForShares::Off {
                clients.push(Client { at, config, share });
            }
        }
        if !clients.is_empty() && !self.policy.allows_mps {
            return Err(Refusal::MpsIsOff);
        }

        let planned: Vec<_> = clients
            .iter()
            .map(|client| self.mps(client, &clients, devices, inventory))
            .collect::<Result<_, _>>()?;
        let mut by_request = BTreeMap::new();
        for (client, mps) in clients.iter().zip(planned) {
            let device = &mut devices[client.at];
            if by_request
                .insert(device.request.clone(), mps.daemon.clone())
                .is_some_and(|other| other != mps.daemon)
            {
                return Err(Refusal::SeveralDaemons(device.request.clone()));
            }
            device.mps = Some(mps);
        }
        Ok(())
    }

    /// Plans one device's daemon and limits. Unshared devices with the same config get one daemon together. A shared
    /// device gets a daemon of its own, which all of its shares use.
    fn mps(
        &self,
        client: &Client<'_>,
        all: &[Client<'_>],
        devices: &[HeldDevice],
        inventory: &Inventory,
    ) -> Result<HeldMps, Refusal> {
        let (device, default) = (&devices[client.at], MpsConfig::default());
        let (index, config) = client.config.unzip();
        let config = config.unwrap_or(&default);
        let group = all.iter().filter(|other| other.config.map(|(index, _)| index) == index);
        let uuids: Vec<_> = group.clone().map(|other| identity(&devices[other.at])).collect();
        let configured =
            config.memory_limit_of(identity(device), &uuids)?.map(MemoryLimit::mib).and_then(NonZeroU64::new);

        let multi_user = match (client.share, self.policy.mps_for_shares) {
            (None, _) | (_, MpsForShares::Off) => config.multi_user,
            (_, chosen) => chosen == MpsForShares::MultiUser,
        };
        let capability = inventory.gpu(&device.uuid).and_then(|gpu| gpu.compute_capability);
        if multi_user && capability.is_some_and(|(major, _)| major < 7) {
            return Err(Refusal::NoMultiUser(device.name.clone()));
        }

        let served =
            group.filter(|other| other.at == client.at || other.share.is_none() && client.share.is_none());
        let locations: BTreeSet<_> =
            served.map(|other| devices[other.at].uuid.clone() + devices[other.at].suffix()).collect();
        let branch =
            inventory.driver_version.as_deref().and_then(DriverVersion::parse).map(|version| version.major());
        if locations.len() > 1
            && device.kind.partition().is_some()
            && branch.is_some_and(|branch| branch < FIRST_WITH_SEVERAL_PARTITIONS)
        {
            return Err(Refusal::SeveralPartitions(device.name.clone()));
        }
        let daemon = checksum(String::from_iter(locations).as_bytes());
        let unusable = |error: mps::Error| Refusal::Directory(error.to_string());
        let share = client.share.unwrap_or_default();
        // The Go driver accepts a percentage of 0, but MPS does not, so 0 is treated as unset.
        let percentage =
            config.thread_percentage.map(api::Percentage::get).filter(|percentage| *percentage > 0);
        Ok(HeldMps {
            pipe: self.daemons.pipe_directory(&daemon).map_err(unusable)?,
            shm: self.daemons.shm_directory(&daemon).map_err(unusable)?,
            daemon,
            multi_user,
            is_share: client.share.is_some(),
            thread_percentage: percentage.into_iter().chain(share.percentage).min(),
            memory_limit_mib: configured.into_iter().chain(share.memory_mib).min(),
            unknown: Default::default(),
        })
    }
}

/// The identifier by which a config refers to the device: its UUID, or its name if the partition is not created yet.
fn identity(device: &HeldDevice) -> &str {
    device.own_uuid().unwrap_or(&device.name)
}
