//! The device metadata files of claims that the Go driver has prepared.
//!
//! The kubelet keeps the CDI ID that the Go driver gave each file. So the file stays where it is, and its spec is
//! written again after a reboot.

use std::fs;
use std::path::PathBuf;

use cdi::{ContainerEdits, Device, Spec};
use kubelet_plugin::ClaimRef;
use model::record::Record;
use node::NodeSnapshot;
use node::device_metadata::check_names;
use node::specs::edits;
use serde_json::Value;

use super::effect::Effect;
use super::metadata::files_of;
use crate::context::Context;
use crate::error::Error;

pub struct GoMetadata;

/// One request's file.
struct File {
    request: String,
    path: PathBuf,
    pod_claim_name: Option<String>,
}

impl Effect for GoMetadata {
    fn apply(&self, context: &Context, record: &mut Record, _: &NodeSnapshot) -> Result<(), Error> {
        self.maintain(context, record, None)
    }

    fn apply_without_driver(&self, context: &Context, record: &mut Record) -> Result<(), Error> {
        self.maintain(context, record, None)
    }

    fn maintain(&self, context: &Context, record: &Record, _: Option<&NodeSnapshot>) -> Result<(), Error> {
        for File { request, path, pod_claim_name } in files(context, record) {
            let place = files_of(context, record, pod_claim_name.as_deref()).path_in_container(&request);
            let edits =
                ContainerEdits { mounts: vec![edits::bind(&path, &place, "ro")], ..Default::default() };
            let device = Device::new(format!("{}_{request}", record.uid), edits);
            let spec =
                Spec::new(format!("{}/metadata", context.store.driver), Default::default(), vec![device]);
            context.specs.write(&spec_name(context, record, &request), &spec)?;
        }
        Ok(())
    }

    fn on_release(&self, context: &Context, record: &Record) {
        for File { request, path, .. } in files(context, record) {
            let removed = context.specs.remove(&spec_name(context, record, &request));
            removed.unwrap_or_else(|cause| tracing::warn!("{cause}"));
            // What stays goes at the end of the takeover.
            let _ = fs::remove_file(path);
        }
    }
}

fn spec_name(context: &Context, record: &Record, request: &str) -> String {
    format!("{}_metadata_{}_{request}", context.store.driver, record.uid)
}

fn files(context: &Context, record: &Record) -> Vec<File> {
    if !record.is_adopted() || ClaimRef::new(&record.namespace, &record.name, &record.uid).is_err() {
        return Vec::new();
    }
    let directory =
        context.store.takeover.go_metadata().join(format!("{}_{}", record.namespace, record.name));
    let file = |entry: fs::DirEntry| {
        let (request, path) = (entry.file_name().into_string().ok()?, entry.path().join("metadata.json"));
        // The file has one object for each API version.
        let first: Value =
            serde_json::Deserializer::from_slice(&fs::read(&path).ok()?).into_iter().next()?.ok()?;
        let pod_claim_name = check_names(first["podClaimName"].as_str(), [request.as_str()]).ok()?;
        (first["metadata"]["uid"] == *record.uid).then_some(File { request, path, pod_claim_name })
    };
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(file).collect()
}
