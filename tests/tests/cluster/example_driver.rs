use e2e::{Cluster, program};

const MANIFEST: &str = "crates/kubelet-plugin/examples/lamp-pod.yaml";
const SLICES: &str = "resourceslices --field-selector spec.driver=lamp.example.com";
const SOCKETS: &str = "find /var/lib/kubelet/plugins_registry -name 'lamp.example.com-*'";
const SPECS: &str = "find /var/run/cdi -name 'example.com-lamp*'";

/// The example driver as a process on the node. Dropping this removes it and all that it left.
struct ExampleDriver<'a> {
    cluster: &'a Cluster,
    log: tempfile::NamedTempFile,
    pid: String,
}

impl<'a> ExampleDriver<'a> {
    fn start(cluster: &'a Cluster) -> Self {
        let (driver, log) = (program("examples/lamp-driver"), tempfile::NamedTempFile::new().unwrap());
        assert!(driver.exists(), "run `cargo build --workspace --example lamp-driver` first");
        let pid =
            cluster.run(&format!("{} node-1 >{} 2>&1 & echo $!", driver.display(), log.path().display()));
        Self { cluster, log, pid }
    }
}

impl Drop for ExampleDriver<'_> {
    fn drop(&mut self) {
        // The pod goes while the driver can still unprepare its claim, and the slices once it can't restore them.
        let remove = format!(
            "set +e; kubectl delete -f {MANIFEST} --ignore-not-found --timeout=1m || kubectl delete pod lamp --force
             kill -KILL {}; kubectl delete {SLICES}; {SOCKETS} -delete; {SPECS} -delete
             rm -rf /var/lib/kubelet/plugins/lamp.example.com",
            self.pid
        );
        self.cluster.command(&remove).output().unwrap();
        // The test harness shows this only if the test fails.
        eprintln!("{}", std::fs::read_to_string(self.log.path()).unwrap_or_default());
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_example_driver_gives_a_pod_the_variable_of_its_device() {
    let cluster = Cluster::empty();
    let driver = ExampleDriver::start(&cluster);
    let names = Vec::from_iter(cluster.devices(3).iter().map(|device| device["name"].clone()));
    assert_eq!(names, ["red", "green", "blue"]);

    cluster.run(&format!("kubectl apply -f {MANIFEST}"));
    assert_eq!(cluster.exec("lamp", "env | grep LAMP_"), "LAMP_GREEN=on");
    assert_eq!(cluster.run(SPECS).lines().count(), 1);

    cluster.run(&format!("kubectl delete -f {MANIFEST} --timeout=3m"));
    cluster.wait_for(SPECS, str::is_empty);
    cluster.run(&format!("kill {}", driver.pid));
    cluster.wait_for(SOCKETS, str::is_empty);

    drop(driver);
    let left = cluster.run("kubectl get resourceslices,deviceclasses,resourceclaims,pods -o name");
    assert!(!left.contains("lamp"), "{left}");
}
