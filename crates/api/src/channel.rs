//! The config of a claim for a ComputeDomain's channel. It is for the driver `compute-domain.nvidia.com`.

use std::cell::RefCell;

use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;
use serde_json::{Value, json};

use crate::fields::Field;
use crate::{API_VERSION, BadEntries, Mistakes, Source, reaches};

/// The longest UID that is accepted, which is also the longest value of a label.
const MAX_UID_BYTES: usize = 63;

/// A valid `ComputeDomainChannelConfig`. Its author may be any tenant, so it only asks, and grants nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelConfig {
    /// The ComputeDomain's UID.
    pub domain: String,
    /// Whether `allocationMode` is `All`.
    pub wants_all: bool,
}

impl ChannelConfig {
    /// The config's `kind`.
    pub const KIND: &str = "ComputeDomainChannelConfig";

    /// Decodes an opaque config's `parameters`. A null field counts as missing.
    pub fn decode(parameters: &Value) -> Result<Self, Mistakes> {
        let mistakes = RefCell::default();
        let config = Self::read(&Field::root(parameters, &mistakes));
        let mistakes = mistakes.into_inner();
        config.filter(|_| mistakes.is_empty()).ok_or(Mistakes(mistakes))
    }

    fn read(root: &Field) -> Option<Self> {
        let [version, kind, domain, mode] =
            root.fields(["apiVersion", "kind", "domainID", "allocationMode"])?;
        version.choice(&[(API_VERSION, ())]);
        kind.choice(&[(Self::KIND, ())]);
        // The Go driver's templates have an empty mode if the ComputeDomain has none.
        let mode = mode.present().filter(|mode| mode.value != "");
        let wants_all = mode.and_then(|mode| mode.choice(&[("Single", false), ("All", true)]));
        let is_uid = |text: &&str| {
            (1..=MAX_UID_BYTES).contains(&text.len())
                && text
                    .split('-')
                    .all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric()))
        };
        let domain = domain.read("the metadata.uid of a ComputeDomain", |value| {
            value.as_str().map(str::trim).filter(is_uid)
        })?;
        Some(Self { domain: domain.to_ascii_lowercase(), wants_all: wants_all.unwrap_or(false) })
    }

    /// The `parameters` that decode to this config.
    pub fn encode(&self) -> Value {
        let mode = if self.wants_all { "All" } else { "Single" };
        json!({"apiVersion": API_VERSION, "kind": Self::KIND, "domainID": self.domain, "allocationMode": mode})
    }

    /// The config for a device that was allocated for `request`: the claim's last one that applies, or else the class's
    /// last one. All of the driver's configs must be valid.
    pub fn for_request(
        driver: &str,
        configs: &[DeviceAllocationConfiguration],
        request: &str,
    ) -> Result<Option<Self>, BadEntries> {
        let (mut applicable, mut invalid) = (Vec::new(), Vec::new());
        for (index, entry) in configs.iter().enumerate() {
            let Some(opaque) = entry.opaque.as_ref().filter(|opaque| opaque.driver == driver) else {
                continue;
            };
            let named = entry.requests.as_deref().unwrap_or_default();
            match Self::decode(&opaque.parameters.0) {
                Ok(config) if named.is_empty() || named.iter().any(|name| reaches(name, request)) => {
                    applicable.push((Source::of(entry), config));
                }
                Ok(_) => {}
                Err(mistakes) => invalid.push((index, Source::of(entry), mistakes)),
            }
        }
        let winner = applicable.into_iter().max_by_key(|(source, _)| *source).map(|(_, config)| config);
        if invalid.is_empty() { Ok(winner) } else { Err(BadEntries(invalid)) }
    }
}
