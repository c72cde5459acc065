//! The config of a GPU that is passed through with VFIO.

use serde_json::Value;

use crate::fields::Field;

/// Which of VFIO's device nodes a container gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VfioConfig {
    /// Whether `iommu.backendPolicy` is `PreferIommuFD` rather than `LegacyOnly`.
    pub prefers_iommufd: bool,
    /// `iommu.enableAPIDevice`, which adds `/dev/vfio/vfio` or `/dev/iommu`.
    pub has_api_device: bool,
}

pub(crate) fn decode(iommu: Field) -> Option<VfioConfig> {
    let [policy, api_device] = iommu.fields(["backendPolicy", "enableAPIDevice"])?.map(Field::present);
    // The Go driver's types write an empty policy if none is set.
    let policy = policy.filter(|policy| policy.value != "");
    Some(VfioConfig {
        prefers_iommufd: policy
            .and_then(|policy| policy.choice(&[("LegacyOnly", false), ("PreferIommuFD", true)]))
            .unwrap_or(false),
        has_api_device: api_device
            .and_then(|field| field.read("true or false", Value::as_bool))
            .unwrap_or(false),
    })
}
