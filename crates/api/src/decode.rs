//! From the JSON that users write to a [`Config`]. The fields and defaults are the Go driver's.
//!
//! A function here that returns `None`, or omits a field, has already recorded a mistake.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde_json::Value;

use crate::fields::Field;
use crate::text::one_of;
use crate::{
    API_VERSION, Config, DeviceKey, GpuConfig, GpuSharing, Interval, Kind, MemoryLimit, MigDeviceConfig,
    MigSharing, Mistakes, MpsConfig, Percentage, Quantity,
};

/// The Go driver's config kinds that the driver `gpu.nvidia.com` does not take.
pub const UNSUPPORTED_KINDS: [&str; 2] = ["ComputeDomainChannelConfig", "ComputeDomainDaemonConfig"];

/// The Go driver had `ImexChannelConfig` only under this version, so that kind may still use it.
const OLD_API_VERSION: &str = "gpu.nvidia.com/v1alpha1";

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    TimeSlicing,
    Mps,
}

const STRATEGIES: [(&str, Strategy); 2] = [("TimeSlicing", Strategy::TimeSlicing), ("MPS", Strategy::Mps)];
const INTERVALS: [(&str, Interval); 4] = [
    ("Default", Interval::Default),
    ("Short", Interval::Short),
    ("Medium", Interval::Medium),
    ("Long", Interval::Long),
];

impl Config {
    /// Decodes an opaque config's `parameters`. A null field counts as missing.
    pub fn decode(parameters: &Value) -> Result<Self, Mistakes> {
        let mistakes = RefCell::default();
        let config = config(&Field::root(parameters, &mistakes));
        let mistakes = mistakes.into_inner();
        config.filter(|_| mistakes.is_empty()).ok_or(Mistakes(mistakes))
    }
}

fn config(root: &Field) -> Option<Config> {
    root.object()?;
    let kind = kind(&root.get("kind"));
    check_version(&root.get("apiVersion"), kind);
    match kind? {
        Kind::Gpu => {
            let [_, _, sharing, limit, clocks] =
                root.fields(["apiVersion", "kind", "sharing", "powerLimitWatts", "lockedClocks"])?;
            let sharing = sharing.present().and_then(gpu_sharing);
            Some(Config::Gpu(GpuConfig { sharing, power: crate::power::decode(limit, clocks) }))
        }
        Kind::MigDevice => {
            let [_, _, sharing] = root.fields(["apiVersion", "kind", "sharing"])?;
            Some(Config::MigDevice(MigDeviceConfig { sharing: sharing.present().and_then(mig_sharing) }))
        }
        Kind::ImexChannel => root.fields(["apiVersion", "kind"]).map(|_| Config::ImexChannel),
        Kind::VfioDevice => {
            let [_, _, iommu] = root.fields(["apiVersion", "kind", "iommu"])?;
            Some(Config::VfioDevice(iommu.present().and_then(crate::vfio::decode).unwrap_or_default()))
        }
    }
}

fn kind(field: &Field) -> Option<Kind> {
    if UNSUPPORTED_KINDS.iter().any(|kind| field.value == kind) {
        let supported = one_of(&Kind::ALL.map(Kind::name));
        field.report(format!("is {}, which this driver does not support; it takes {supported}", field.value));
        return None;
    }
    field.choice(&Kind::ALL.map(|kind| (kind.name(), kind)))
}

fn check_version(field: &Field, kind: Option<Kind>) {
    let may_be_old = matches!(kind, None | Some(Kind::ImexChannel));
    if field.value != API_VERSION && !(may_be_old && field.value == OLD_API_VERSION) {
        let is_near = |text: &str| text.contains("nvidia") || crate::closest(text, [API_VERSION]).is_some();
        field.reject(API_VERSION, field.value.as_str().is_some_and(is_near).then_some(API_VERSION));
    }
}

fn gpu_sharing(sharing: Field) -> Option<GpuSharing> {
    let [strategy, time_slicing, mps] = sharing.fields(["strategy", "timeSlicingConfig", "mpsConfig"])?;
    let strategy = strategy.choice(&STRATEGIES);
    let interval = block_of(Strategy::TimeSlicing, strategy, time_slicing).and_then(interval);
    let mps = block_of(Strategy::Mps, strategy, mps).and_then(mps_config);
    Some(match strategy? {
        Strategy::TimeSlicing => GpuSharing::TimeSlicing(interval.unwrap_or_default()),
        Strategy::Mps => GpuSharing::Mps(mps.unwrap_or_default()),
    })
}

fn mig_sharing(sharing: Field) -> Option<MigSharing> {
    let [strategy, mps] = sharing.fields(["strategy", "mpsConfig"])?;
    let strategy = strategy.choice(&STRATEGIES);
    let mps = block_of(Strategy::Mps, strategy, mps).and_then(mps_config);
    Some(match strategy? {
        Strategy::TimeSlicing => MigSharing::TimeSlicing,
        Strategy::Mps => MigSharing::Mps(mps.unwrap_or_default()),
    })
}

/// The settings block of the strategy `owner`. A block for another strategy than the chosen one is a mistake,
/// because ignoring it would run the pod without the limits that it asked for.
fn block_of(owner: Strategy, chosen: Option<Strategy>, block: Field) -> Option<Field> {
    let block = block.present()?;
    if let Some((name, _)) =
        STRATEGIES.iter().find(|(_, strategy)| Some(*strategy) == chosen && *strategy != owner)
    {
        block.report(format!("does not go with the strategy {name}; remove it, or change the strategy"));
    }
    Some(block)
}

fn interval(time_slicing: Field) -> Option<Interval> {
    let [interval] = time_slicing.fields(["interval"])?;
    interval.present()?.choice(&INTERVALS)
}

fn mps_config(mps: Field) -> Option<MpsConfig> {
    let names = [
        "defaultActiveThreadPercentage",
        "defaultPinnedDeviceMemoryLimit",
        "defaultPerDevicePinnedMemoryLimit",
        "multiUser",
    ];
    let [threads, memory, per_device, multi_user] = mps.fields(names)?.map(Field::present);
    Some(MpsConfig {
        thread_percentage: threads.and_then(percentage),
        memory_limit: memory.and_then(memory_limit),
        device_memory_limits: per_device.map(device_memory_limits).unwrap_or_default(),
        multi_user: multi_user.and_then(|field| field.read("true or false", Value::as_bool)).unwrap_or(false),
    })
}

/// Accepts `50.0` too, because Go's tools convert it to `50`.
fn percentage(field: Field) -> Option<Percentage> {
    field.read("a whole number from 0 to 100", |value| {
        value.as_f64()?.to_string().parse::<u64>().ok()?.try_into().ok()
    })
}

fn device_memory_limits(limits: Field) -> BTreeMap<DeviceKey, MemoryLimit> {
    let entry = |key: &String| {
        let field = limits.get(key).present()?;
        let key =
            DeviceKey::try_from(key.clone()).map_err(|rule| field.report(format!("names no device; {rule}")));
        key.ok().zip(memory_limit(field))
    };
    limits.object().into_iter().flat_map(|limits| limits.keys()).filter_map(entry).collect()
}

fn memory_limit(field: Field) -> Option<MemoryLimit> {
    let parse = |text: &str| MemoryLimit::from_bytes(text.trim().parse::<Quantity>().ok()?.units()?);
    let text = field.value.as_str().map_or_else(|| field.value.to_string(), String::from);
    parse(&text).or_else(|| {
        // Suggest the right unit for common misspellings such as 10GB, 10 GiB and 512m.
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let meant = unit.get(..1).map(|letter| format!("{}{}i", number.trim(), letter.to_uppercase()));
        let meant = meant.filter(|meant| unit.len() <= "GiB".len() && parse(meant).is_some());
        field.reject("a quantity of at least 1Mi, such as 10Gi", meant.as_deref());
        None
    })
}
