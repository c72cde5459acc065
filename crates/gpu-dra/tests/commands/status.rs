//! `status` against stand-ins for the API server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use testkit::{ApiServer, assert_has, complaint_of, stdout_of};

use crate::{PROGRAM, gpu_dra};

const API: &str = "/apis/resource.k8s.io/v1";

fn file(kubeconfig: &Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    testkit::write(&file, kubeconfig.to_string());
    file
}

fn status(kubeconfig: &NamedTempFile) -> Command {
    let mut command = gpu_dra("status");
    command.args(["--by", "gpu,claim", "--kubeconfig"]).arg(kubeconfig.path());
    command
}

fn slice(node: &str) -> Value {
    let attributes =
        json!({"productName": {"string": "NVIDIA L4"}, "uuid": {"string": format!("GPU-{node}")}});
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let devices = json!([{"name": "gpu-0", "attributes": attributes}]);
    json!({"metadata": {"name": node}, "spec": {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": devices}})
}

/// Nodes `a` and `b` have one GPU each. Namespace `x` holds the first, and `y` waits for one.
fn cluster(pod: &str) -> ApiServer {
    let api = ApiServer::start();
    let class = json!({"metadata": {"name": "gpu"}, "spec": {"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]}});
    // The stand-in does not list classes, but serves any object at its path.
    api.put(API, json!({"metadata": {"name": "deviceclasses"}, "items": [class]}));
    ["a", "b"].into_iter().for_each(|node| api.put_slice(slice(node)));

    let result = json!({"request": "gpu", "driver": "gpu.nvidia.com", "pool": "a", "device": "gpu-0"});
    let held = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"resource": "pods", "name": pod, "uid": "1"}]});
    for (namespace, status) in [("x", held), ("y", json!({}))] {
        let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}});
        let claim =
            json!({"metadata": {"namespace": namespace, "name": "job"}, "spec": spec, "status": status});
        api.put(&format!("{API}/namespaces/{namespace}/resourceclaims"), claim);
    }
    api
}

/// A server that gives `answer`'s status and body for each request line.
pub fn scripted(answer: fn(&str) -> (u16, Value)) -> NamedTempFile {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut kubeconfig = ApiServer::start().kubeconfig();
    kubeconfig["clusters"][0]["cluster"]["server"] =
        format!("http://{}", listener.local_addr().unwrap()).into();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (code, body) = answer(&head[0]);
            write!(stream, "HTTP/1.1 {code} -\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    file(&kubeconfig)
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of(command.args(["-o", "json"]))).unwrap()
}

#[test]
fn the_tables_show_gpus_holders_and_pending_claims_and_nothing_is_written() {
    let api = cluster("trainer");
    let expected = "\
MODEL      TOTAL  FREE  HELD  IDLE  UNHEALTHY  MAINTENANCE  UNAVAILABLE
NVIDIA L4  2      1     1     0     0          0            0

NODE  GPU    PRODUCT    STATE  ROOM FOR
a     gpu-0  NVIDIA L4  held   -
b     gpu-0  NVIDIA L4  free   gpu*1

POOL  DEVICE  CLAIM  PODS     USE        UUID
a     gpu-0   x/job  trainer  exclusive  GPU-a

PENDING CLAIM  REASON  DETAIL
y/job          fits    its devices are free on b; no pod uses it, or its pod waits for something else

2 GPUs, 1 free, 1 held; 1 pending claim
";
    assert_eq!((stdout_of(&mut status(&file(&api.kubeconfig()))).as_str(), api.writes()), (expected, 0));
}

#[test]
fn filters_narrow_the_view_but_not_what_counts_as_held() {
    let kubeconfig = file(&cluster("trainer").kubeconfig());
    let of_y = report(status(&kubeconfig).args(["--node", "a", "-n", "y"]));
    let gpu = json!({
        "node": "a", "name": "gpu-0", "product": "NVIDIA L4", "uuid": "GPU-a", "state": "held", "reason": null, "idle": false,
        "taints": [], "slots": [], "free": {}, "capacityLeft": {},
    });
    assert_eq!(
        [&of_y["gpus"], &of_y["holdings"], &of_y["pending"][0]["reason"]],
        [&json!([gpu]), &json!([]), &json!("allTaken")]
    );

    let of_x = report(status(&kubeconfig).args(["--namespace", "x"]));
    let holding = json!({
        "pool": "a", "device": "gpu-0", "published": true, "profile": null, "uuid": "GPU-a", "namespace": "x", "claim": "job",
        "request": "gpu", "pods": ["trainer"], "adminAccess": false, "shareID": null, "consumedCapacity": {},
        "since": null, "memoryBytes": null, "memoryUsedBytes": null, "idleSince": null,
    });
    assert_eq!([&of_x["holdings"], &of_x["pending"]], [&json!([holding]), &json!([])]);
    assert_has(report(status(&kubeconfig).args(["--node", "c"]))["warnings"].to_string(), "no GPU in node c");
}

#[test]
fn as_a_kubectl_plugin_it_honours_the_variable_and_the_context() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("kubectl-gpu_dra");
    testkit::link(&link, PROGRAM);
    let other = cluster("second").kubeconfig().to_string().replace("\"test\"", "\"other\"");
    let files = [file(&cluster("first").kubeconfig()), file(&serde_json::from_str(&other).unwrap())];
    let plugin = |flags: &[&str]| {
        let mut command = Command::new(&link);
        command
            .env_clear()
            .env("KUBECONFIG", std::env::join_paths(files.iter().map(NamedTempFile::path)).unwrap());
        command.args(["status", "--by", "claim"]).args(flags);
        command
    };
    assert_has(stdout_of(&mut plugin(&[])), "first");
    assert_has(stdout_of(&mut plugin(&["--context", "other"])), "second");
    assert_has(complaint_of(&mut plugin(&["--context", "third"])), "third; check --kubeconfig and --context");
    assert_has(stdout_of(&mut plugin(&["--help"])), "Usage: kubectl gpu-dra status");
}

#[test]
fn every_page_is_read() {
    let kubeconfig =
        scripted(|request| match (request.contains("resourceslices"), request.contains("continue=more")) {
            _ if !request.contains("limit=") => (400, json!({})),
            (true, false) => (200, json!({"metadata": {"continue": "more"}, "items": [slice("a")]})),
            (true, true) => (200, json!({"metadata": {"continue": ""}, "items": [slice("b")]})),
            (false, _) => (200, json!({"metadata": {}, "items": []})),
        });
    assert_has(stdout_of(&mut status(&kubeconfig)), "2 GPUs, 2 free");
}

#[test]
fn a_failure_names_its_fix() {
    let broken = scripted(|_| (500, json!({"kind": "Status", "code": 500, "message": "not \u{1b}now"})));
    assert_has(
        complaint_of(&mut status(&broken)),
        r"cannot list deviceclasses: not \u001bnow (500); try again",
    );
    let forbidden = scripted(|_| (403, json!({"kind": "Status", "code": 403, "message": "raw"})));
    assert_has(
        complaint_of(&mut status(&forbidden)),
        "may not list deviceclasses in the whole cluster; an administrator can",
    );
    let api = ApiServer::start();
    assert_has(complaint_of(&mut status(&file(&api.kubeconfig()))), "from Kubernetes 1.34");
    api.set(testkit::Availability::Down);
    assert_has(complaint_of(&mut status(&file(&api.kubeconfig()))), "check --kubeconfig");
}

#[test]
fn the_cluster_cannot_write_to_the_terminal() {
    let kubeconfig = file(&cluster("\u{1b}[2J\u{9b}").kubeconfig());
    for format in ["text", "json"] {
        assert_has(stdout_of(status(&kubeconfig).args(["-o", format])), r"\u001b[2J\u009b");
    }
}

#[test]
fn a_tenant_is_not_told_that_anything_is_free_while_the_controller_is_silent() {
    let kubeconfig = scripted(|request| {
        let class = json!({"metadata": {"name": "gpu", "annotations": {"gpu.nvidia.com/usage-namespace": "ours"}}, "spec": {}});
        let old = api::cluster::usage::Usage::of(
            [].iter(),
            serde_json::from_value(json!("2020-01-01T00:00:00Z")).unwrap(),
        );
        let bytes = k8s_openapi::ByteString(old.encode().unwrap());
        match request {
            _ if request.contains("/deviceclasses") => (200, json!({"metadata": {}, "items": [class]})),
            _ if request.contains("/v1/resourceclaims") => (403, json!({"kind": "Status", "code": 403})),
            _ if request.contains("/ours/configmaps/") => {
                (200, json!({"metadata": {}, "binaryData": {"usage.json.gz": bytes}}))
            }
            _ => (200, json!({"metadata": {}, "items": []})),
        }
    });
    assert_has(complaint_of(&mut status(&kubeconfig)), "cannot tell what is free");
}
