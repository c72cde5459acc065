//! Writes a driver's entries into a claim's `status.devices`, in protobuf.
//!
//! The API server compares a claim's opaque parameters byte by byte, and a patch or a JSON update re-encodes them.
//! If the parameters were created with whitespace, the update then fails as a change to an immutable field.
//! Only protobuf carries those bytes unchanged.

use http::header::{ACCEPT, CONTENT_TYPE};
use http::{Method, Request};
use kube::Client;
use prost::encoding::{self, DecodeContext};
use prost::{DecodeError, Message};

use crate::claim_error::ClaimError;
use crate::claim_ref::ClaimRef;
use crate::describe;
use crate::request::is_retryable_status;

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
/// The protobuf field number of `devices` in a claim's status.
const DEVICES: u32 = 4;

/// What a driver reports about one of a claim's devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceStatus {
    /// The pool, as in the claim's allocation.
    pub pool: String,
    /// The device, as in the claim's allocation.
    pub device: String,
    /// The share, as in the claim's allocation.
    pub share_id: Option<String>,
    /// Any JSON of up to 10 KiB.
    pub data: serde_json::Value,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "1")]
    kind: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    object: Vec<u8>,
}

#[derive(Message)]
struct Claim {
    #[prost(bytes = "vec", tag = "1")]
    metadata: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    spec: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    status: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "5")]
    uid: String,
}

#[derive(Message)]
struct Devices {
    #[prost(message, repeated, tag = "4")]
    entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(string, tag = "1")]
    driver: String,
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    device: String,
    #[prost(message, optional, tag = "5")]
    data: Option<Raw>,
    #[prost(string, optional, tag = "7")]
    share_id: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
struct Raw {
    #[prost(bytes = "vec", tag = "1")]
    json: Vec<u8>,
}

/// The `Status` object that the API server returns with an error.
#[derive(Message)]
struct Failure {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(message, optional, tag = "5")]
    details: Option<Details>,
}

#[derive(Message)]
struct Details {
    #[prost(string, tag = "1")]
    name: String,
}

pub(crate) async fn write(
    client: &Client,
    claim: &ClaimRef,
    driver: &str,
    devices: Vec<DeviceStatus>,
) -> Result<(), ClaimError> {
    let path =
        format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims/{}", claim.namespace, claim.name);
    let mut envelope = exchange(client, claim, Method::GET, &path, Vec::new()).await?;
    let mut stored = Claim::decode(&*envelope.object).map_err(undecodable)?;
    if Metadata::decode(&*stored.metadata).map_err(undecodable)?.uid != claim.uid {
        return Err(ClaimError::Missing);
    }
    let entry = |DeviceStatus { pool, device, share_id, data }| {
        let data = Some(Raw { json: data.to_string().into() });
        Entry { driver: driver.into(), pool, device, data, share_id }
    };
    let wanted = Devices { entries: devices.into_iter().map(entry).collect() };
    let (others, own) = split(&stored.status, driver).map_err(undecodable)?;
    if own == wanted.entries {
        return Ok(());
    }
    stored.status = [others, wanted.encode_to_vec()].concat();
    envelope.object = stored.encode_to_vec();
    // The claim's resource version makes the update fail if another writer changed the claim since the read.
    let (path, body) =
        (format!("{path}/status?fieldManager={driver}"), [MAGIC, &envelope.encode_to_vec()].concat());
    exchange(client, claim, Method::PUT, &path, body).await.map(drop)
}

/// Splits an encoded status into everything else and the driver's entries. Unknown fields are kept byte for byte.
fn split(mut status: &[u8], driver: &str) -> Result<(Vec<u8>, Vec<Entry>), DecodeError> {
    let (mut others, mut own) = (Vec::new(), Vec::new());
    while !status.is_empty() {
        let start = status;
        let (number, wire_type) = encoding::decode_key(&mut status)?;
        encoding::skip_field(wire_type, number, &mut status, DecodeContext::default())?;
        let field = &start[..start.len() - status.len()];
        let entry = if number == DEVICES { Devices::decode(field)?.entries.pop() } else { None };
        match entry.filter(|entry| entry.driver == driver) {
            Some(entry) => own.push(entry),
            None => others.extend(field),
        }
    }
    Ok((others, own))
}

async fn exchange(
    client: &Client,
    claim: &ClaimRef,
    method: Method,
    path: &str,
    body: Vec<u8>,
) -> Result<Envelope, ClaimError> {
    let request =
        Request::builder().method(method).uri(path).header(ACCEPT, PROTOBUF).header(CONTENT_TYPE, PROTOBUF);
    let request = request.body(body.into()).map_err(|cause| ClaimError::Refused(cause.to_string()))?;
    let unreachable = |error| ClaimError::Unreachable(describe(&error));
    let (head, body) = client.send(request).await.map_err(unreachable)?.into_parts();
    let bytes = body.collect_bytes().await.map_err(unreachable)?;
    let envelope = Envelope::decode(bytes.strip_prefix(MAGIC).unwrap_or(&bytes));
    if head.status.is_success() {
        return envelope.map_err(undecodable);
    }
    let failure = envelope.and_then(|envelope| Failure::decode(&*envelope.object)).unwrap_or_default();
    let cause = format!("{}: {}", head.status, failure.message);
    Err(match head.status.as_u16() {
        // A proxy, or an API server that is still starting, also returns 404, but without the claim's name.
        404 if failure.details.is_some_and(|about| about.name == claim.name) => ClaimError::Missing,
        code if is_retryable_status(code) => ClaimError::Unreachable(cause),
        _ => ClaimError::Refused(cause),
    })
}

fn undecodable(cause: DecodeError) -> ClaimError {
    ClaimError::Refused(format!("its answer is no protobuf: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_drivers_own_entries_are_taken_out(unknown: Vec<u8>, number in 5..999u32) {
            let of = |driver: &str| Devices { entries: vec![Entry { driver: driver.into(), ..Default::default() }] };
            let mut later_field = Vec::new();
            encoding::bytes::encode(number, &unknown, &mut later_field);
            let status = [of("other").encode_to_vec(), of("own").encode_to_vec(), later_field.clone()].concat();
            let others = [of("other").encode_to_vec(), later_field].concat();
            prop_assert_eq!(split(&status, "own"), Ok((others, of("own").entries)));
            prop_assert!(split(&unknown, "own").ok().is_none_or(|(rest, _)| rest == unknown));
        }
    }
}
