//! An operator's and a tenant's everyday tasks. These tests share one installation.

mod fleet;
mod mistakes;
mod tenants;

use e2e::{Cluster, SIMULATED, program};
use serde_json::{Value, json};

fn cluster() -> Cluster {
    let cluster = Cluster::with(&format!("{SIMULATED} --set simulation.gpus=4,tenantStatus.enabled=true"));
    cluster.devices(4);
    cluster
}

/// The start of a line that runs the plugin for kubectl.
fn plugin() -> String {
    format!("PATH={}:$PATH kubectl gpu-dra", program("").display())
}

fn claim(namespace: &str, name: &str, exactly: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"namespace": namespace, "name": name},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}})
}

/// A pod for the claim of the same name. It is scheduled, but has no container that needs a GPU.
fn pod(namespace: &str, name: &str) -> Value {
    let spec = json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": name}], "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "debian:stable-slim"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(items)})
}

/// Runs `kubectl ARGUMENTS -f` on an object, and returns all that it printed, whether or not it failed.
fn attempt(cluster: &Cluster, arguments: &str, object: &Value) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    testkit::write(&file, object.to_string());
    cluster.run(&format!("kubectl {arguments} -f {} 2>&1 || true", file.path().display()))
}
