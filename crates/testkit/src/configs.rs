//! The configs with which the admission policy, `validate` and prepare are all tested.

use serde_json::{Value, json};

/// One config.
pub struct ConfigCase {
    /// The field that a refusal must name, or `None` if the config is valid.
    pub field: Option<&'static str>,
    /// The config's `opaque`, with its driver and parameters.
    pub opaque: Value,
}

/// The cases of `tests/fixtures/configs.txt`.
pub fn config_cases() -> Vec<ConfigCase> {
    let case = |line: &'static str| {
        let (field, parameters) = line.split_once(' ').unwrap();
        let parameters: Value = serde_json::from_str(parameters).unwrap();
        let is_for_domains = parameters["kind"] == "ComputeDomainChannelConfig";
        let driver = if is_for_domains { "compute-domain.nvidia.com" } else { "gpu.nvidia.com" };
        ConfigCase {
            field: Some(field).filter(|field| *field != "-"),
            opaque: json!({"driver": driver, "parameters": parameters}),
        }
    };
    include_str!("../../../tests/fixtures/configs.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(case)
        .collect()
}
