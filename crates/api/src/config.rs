//! The decoded config types. User input goes through [`Config::decode`].

use std::fmt;

use crate::{MpsConfig, PowerConfig, VfioConfig};

/// The `apiVersion` of every config.
pub const API_VERSION: &str = "resource.nvidia.com/v1beta1";

/// A valid config, with its defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Config {
    /// For whole GPUs.
    Gpu(GpuConfig),
    /// For MIG partitions.
    MigDevice(MigDeviceConfig),
    /// For IMEX channels. It has no fields.
    ImexChannel,
    /// For GPUs that are passed through.
    VfioDevice(VfioConfig),
}

/// What a claim asks of a whole GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuConfig {
    /// `None` leaves the GPU's settings as they are.
    pub sharing: Option<GpuSharing>,
    /// `powerLimitWatts` and `lockedClocks`.
    pub power: PowerConfig,
}

/// What a claim asks of a MIG partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MigDeviceConfig {
    /// `None` leaves the partition as it is.
    pub sharing: Option<MigSharing>,
}

/// How processes share a whole GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuSharing {
    /// The processes take turns on the GPU.
    TimeSlicing(Interval),
    /// The processes run concurrently, through an MPS server.
    Mps(MpsConfig),
}

/// How processes share a MIG partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MigSharing {
    /// The processes take turns, which is the default. A MIG partition has no interval setting.
    TimeSlicing,
    /// The processes run concurrently, through an MPS server.
    Mps(MpsConfig),
}

/// The length of a time slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Interval {
    /// The NVIDIA driver's default.
    #[default]
    Default,
    /// Favours latency.
    Short,
    /// Between `Short` and `Long`.
    Medium,
    /// Favours throughput.
    Long,
}

/// A config's `kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `GpuConfig`
    Gpu,
    /// `MigDeviceConfig`
    MigDevice,
    /// `ImexChannelConfig`
    ImexChannel,
    /// `VfioDeviceConfig`
    VfioDevice,
}

/// A device's `type` attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceType {
    /// `gpu`
    Gpu,
    /// `mig`
    Mig,
    /// `imex-channel`
    ImexChannel,
    /// `vfio`
    Vfio,
}

impl Config {
    /// The config's `kind`.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Gpu(_) => Kind::Gpu,
            Self::MigDevice(_) => Kind::MigDevice,
            Self::ImexChannel => Kind::ImexChannel,
            Self::VfioDevice(_) => Kind::VfioDevice,
        }
    }

    /// The MPS settings, if the sharing strategy is MPS.
    pub fn mps(&self) -> Option<&MpsConfig> {
        match self {
            Self::Gpu(GpuConfig { sharing: Some(GpuSharing::Mps(mps)), .. })
            | Self::MigDevice(MigDeviceConfig { sharing: Some(MigSharing::Mps(mps)) }) => Some(mps),
            _ => None,
        }
    }

    /// The power limit and clocks to set on a whole GPU, if the config asks for any.
    pub fn power(&self) -> Option<PowerConfig> {
        let Self::Gpu(GpuConfig { power, .. }) = self else { return None };
        Some(*power).filter(|power| *power != PowerConfig::default())
    }

    /// The interval to set on a whole GPU, if its strategy is time-slicing.
    pub fn interval(&self) -> Option<Interval> {
        match self {
            Self::Gpu(GpuConfig { sharing: Some(GpuSharing::TimeSlicing(interval)), .. }) => Some(*interval),
            _ => None,
        }
    }
}

impl Kind {
    /// Every kind that is supported.
    pub const ALL: [Self; 4] = [Self::Gpu, Self::MigDevice, Self::ImexChannel, Self::VfioDevice];

    /// The kind as a config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "GpuConfig",
            Self::MigDevice => "MigDeviceConfig",
            Self::ImexChannel => "ImexChannelConfig",
            Self::VfioDevice => "VfioDeviceConfig",
        }
    }
}

impl DeviceType {
    /// The value of the `type` attribute.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Mig => "mig",
            Self::ImexChannel => "imex-channel",
            Self::Vfio => "vfio",
        }
    }

    /// The only config kind that applies to this device type.
    pub fn kind(self) -> Kind {
        match self {
            Self::Gpu => Kind::Gpu,
            Self::Mig => Kind::MigDevice,
            Self::Vfio => Kind::VfioDevice,
            Self::ImexChannel => Kind::ImexChannel,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "a whole GPU",
            Self::Mig => "a MIG partition",
            Self::ImexChannel => "an IMEX channel",
            Self::Vfio => "a GPU for VFIO",
        })
    }
}
