//! The state that the controller shares with the nodes, as ConfigMaps in the driver's namespace.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::names::STATE_LABEL;

const KEY: &str = "state.json";

pub trait Shared: Serialize + DeserializeOwned {
    /// The value of [`STATE_LABEL`].
    const KIND: &str;

    fn object_name(&self) -> String;

    fn more_labels(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn to_config_map(&self) -> ConfigMap {
        let mut labels = self.more_labels();
        labels.insert(STATE_LABEL.into(), Self::KIND.into());
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(self.object_name()),
                labels: Some(labels),
                ..Default::default()
            },
            data: Some([(KEY.into(), serde_json::json!(self).to_string())].into()),
            ..Default::default()
        }
    }

    /// `None` if the ConfigMap is something else, or is damaged.
    fn from_config_map(map: &ConfigMap) -> Option<Self> {
        let state: Self = serde_json::from_str(map.data.as_ref()?.get(KEY)?).ok()?;
        (map.metadata.name == Some(state.object_name())).then_some(state)
    }
}
