//! Claims and failures in Kubernetes' protobuf, as far as a write of `status.devices` needs them.

use prost::Message;
use serde_json::{Value, json};

const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "2")]
    object: Vec<u8>,
}

#[derive(Message)]
struct Claim {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "3")]
    status: ClaimStatus,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, tag = "6")]
    resource_version: String,
}

#[derive(Message)]
struct ClaimStatus {
    #[prost(message, repeated, tag = "4")]
    devices: Vec<Entry>,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    driver: String,
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    device: String,
    #[prost(message, optional, tag = "5")]
    data: Option<Text>,
    #[prost(string, optional, tag = "7")]
    share_id: Option<String>,
    /// Stands for the fields that the plugin does not know.
    #[prost(string, optional, tag = "6")]
    network_data: Option<String>,
}

#[derive(Message)]
struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

#[derive(Message)]
struct Failure {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(message, required, tag = "5")]
    details: Text,
}

/// A claim, or a `Status`.
pub fn encode(object: &Value) -> Vec<u8> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let entry = |entry: &Value| Entry {
        driver: text(&entry["driver"]),
        pool: text(&entry["pool"]),
        device: text(&entry["device"]),
        data: entry.get("data").map(|data| Text { text: data.to_string() }),
        share_id: entry.get("shareID").map(text),
        network_data: entry.get("networkData").map(Value::to_string),
    };
    let object = if object["kind"] == "Status" {
        let details = Text { text: text(&object["details"]["name"]) };
        Failure { message: text(&object["message"]), details }.encode_to_vec()
    } else {
        let [name, uid, resource_version] =
            ["name", "uid", "resourceVersion"].map(|key| text(&object["metadata"][key]));
        let devices = object["status"]["devices"].as_array().into_iter().flatten().map(entry).collect();
        Claim { metadata: Metadata { name, uid, resource_version }, status: ClaimStatus { devices } }
            .encode_to_vec()
    };
    [MAGIC, &Envelope { object }.encode_to_vec()].concat()
}

/// A claim's version and its devices' status. `None` if it is no protobuf.
pub fn decode(bytes: &[u8]) -> Option<Value> {
    let envelope = Envelope::decode(bytes.strip_prefix(MAGIC)?).unwrap();
    let Claim { metadata, status } = Claim::decode(&*envelope.object).unwrap();
    let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let entry = |Entry { driver, pool, device, data, share_id, network_data }| {
        let mut entry = json!({"driver": driver, "pool": pool, "device": device, "shareID": share_id,
            "data": data.map(|data| parse(data.text)), "networkData": network_data.map(parse)});
        entry.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        entry
    };
    let devices = Vec::from_iter(status.devices.into_iter().map(entry));
    Some(json!({"metadata": {"resourceVersion": metadata.resource_version}, "status": {"devices": devices}}))
}
