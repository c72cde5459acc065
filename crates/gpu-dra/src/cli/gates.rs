//! `--feature-gates`, in the syntax and with the names of the Go driver.

use std::collections::BTreeMap;
use std::str::FromStr;

use node::vfio::Features;

const DEVICE_METADATA: &str = "DeviceMetadata";
const DYNAMIC_MIG: &str = "DynamicMIG";
const FABRIC_PARTITIONS: &str = "FabricManagerPartitioning";
const PASSTHROUGH: &str = "PassthroughSupport";
const MPS: &str = "MPSSupport";
/// Unlike in the Go driver, these three gates are on by default.
const HEALTH_CHECK: &str = "NVMLDeviceHealthCheck";
const TIME_SLICING: &str = "TimeSlicingSettings";
const CONSUMABLE_SHARES: &str = "ConsumableShares";

/// Gates of features that this driver lacks. Turning one on logs a warning.
const UNSUPPORTED: [&str; 1] = ["DRAListTypeAttributes"];

/// Gates that only tune the Go driver's own ComputeDomain daemons, or Kubernetes' logging library.
const IRRELEVANT: [&str; 9] = [
    "AllAlpha",
    "AllBeta",
    "ComputeDomainCliques",
    "ContextualLogging",
    "CrashOnNVLinkFabricErrors",
    "HostManagedIMEXDaemon",
    "IMEXDaemonsWithDNSNames",
    "LoggingAlphaOptions",
    "LoggingBetaOptions",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeatureGates(BTreeMap<&'static str, bool>);

impl FeatureGates {
    /// Whether partitions are made when claims ask for them.
    pub fn dynamic_mig(&self) -> bool {
        self.0.get(DYNAMIC_MIG) == Some(&true)
    }

    pub fn device_metadata(&self) -> bool {
        self.0.get(DEVICE_METADATA) == Some(&true)
    }

    pub fn bus_features(&self) -> Features {
        let is_on = |gate| self.0.get(gate) == Some(&true);
        Features { passthrough: is_on(PASSTHROUGH), fabric_partitions: is_on(FABRIC_PARTITIONS) }
    }

    pub fn mps(&self) -> bool {
        self.0.get(MPS) == Some(&true)
    }

    pub fn time_slicing(&self) -> bool {
        self.0.get(TIME_SLICING) != Some(&false)
    }

    pub fn consumable_shares(&self) -> bool {
        self.0.get(CONSUMABLE_SHARES) != Some(&false)
    }

    pub fn health_check(&self) -> bool {
        self.0.get(HEALTH_CHECK) != Some(&false)
    }

    /// The gates that are on, but can't be honoured.
    pub fn unsupported(&self) -> impl Iterator<Item = &'static str> {
        UNSUPPORTED.into_iter().filter(|gate| self.0.get(gate) == Some(&true))
    }
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = || {
            [
                DEVICE_METADATA,
                DYNAMIC_MIG,
                FABRIC_PARTITIONS,
                MPS,
                PASSTHROUGH,
                HEALTH_CHECK,
                TIME_SLICING,
                CONSUMABLE_SHARES,
            ]
            .into_iter()
            .chain(UNSUPPORTED)
            .chain(IRRELEVANT)
        };
        let setting = |setting: &str| {
            let (name, value) =
                setting.split_once('=').ok_or(format!("{setting:?} needs =true or =false"))?;
            let gate = known().find(|gate| *gate == name.trim()).ok_or_else(|| {
                format!("unknown gate {name:?}; the gates are {}", known().collect::<Vec<_>>().join(", "))
            })?;
            match value.trim().to_lowercase().as_str() {
                "true" | "t" | "1" => Ok((gate, true)),
                "false" | "f" | "0" => Ok((gate, false)),
                _ => Err(format!("{gate} is {value:?}, not true or false")),
            }
        };
        text.split(',')
            .filter(|setting| !setting.trim().is_empty())
            .map(setting)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn mistakes_are_named() {
        for (text, message) in
            [("MPSSupport", "needs =true"), ("Mps=true", "the gates are"), ("MPSSupport=on", "not true")]
        {
            assert!(text.parse::<FeatureGates>().unwrap_err().contains(message), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_last_setting_wins_and_a_trailing_comma_is_fine(
            settings in prop::collection::vec((prop::sample::select(&IRRELEVANT[..]), any::<bool>()), 0..8),
        ) {
            let text: String = settings.iter().map(|(gate, on)| format!("{gate}={on}, ")).collect();
            prop_assert_eq!(text.parse(), Ok(FeatureGates(settings.into_iter().collect())));
        }
    }
}
