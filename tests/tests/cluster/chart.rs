use e2e::{Cluster, SIMULATED, repository, test_root};
use testkit::{assert_has, complaint_of};

/// Values that the Go driver's chart has, or refuses as well.
const NOT_HONOURED: [&str; 6] = [
    "altProcDevices=/tmp/devices",
    "featureGates.DRAListTypeAttributes=true",
    "image.repository=registry.k8s.io/dra-driver-nvidia/dra-driver-nvidia-gpu",
    "namespace=nvidia",
    "nvidiaCtkPath=/usr/bin/nvidia-ctk",
    "resources.gpus.enabled=false,resources.computeDomains.enabled=false",
];

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_default_values_give_a_ready_pod_with_least_rights_and_no_shell() {
    let cluster = Cluster::with("");
    cluster.devices(0);
    cluster.wait_for_log("no NVIDIA driver under /. Tried");

    let rights = |account: &str| {
        cluster.run(&format!(
            "kubectl auth can-i --list --as system:serviceaccount:gpu-dra:{account} | tr -s ' '"
        ))
    };
    let (ours, anyones) = (rights("gpu-dra-kubelet-plugin"), rights("default"));
    let mut granted: Vec<_> =
        ours.lines().filter(|line| !anyones.lines().any(|other| other == *line)).collect();
    granted.sort_unstable();
    let slices = "resourceslices.resource.k8s.io [] [] [list watch create update delete]";
    assert_eq!(
        granted,
        [
            "events.events.k8s.io [] [] [create patch]",
            "nodes [] [] [get list watch patch]",
            "nodes/status [] [] [patch]",
            "resourceclaims.resource.k8s.io [] [] [get]",
            "resourceclaims.resource.k8s.io/driver [] [gpu.nvidia.com] [associated-node:update]",
            "resourceclaims.resource.k8s.io/status [] [] [update]",
            slices,
            "subjectaccessreviews.authorization.k8s.io [] [] [create]",
            "tokenreviews.authentication.k8s.io [] [] [create]",
        ]
    );

    let exec = "kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin --";
    assert_has(cluster.run(&format!("{exec} gpu-dra --version")), env!("CARGO_PKG_VERSION"));
    for absent in ["sh", "gpu-sim"] {
        assert_has(cluster.run(&format!("{exec} {absent} 2>&1 || true")), "executable file not found");
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn simulation_refuses_a_node_with_a_real_driver() {
    let mut cluster = Cluster::empty();
    cluster.run(&format!(
        "mkdir -p /run/nvidia/driver; mount --bind {} /run/nvidia/driver",
        test_root("driver-550").display()
    ));
    cluster.start_install(SIMULATED);
    let status = "kubectl -n gpu-dra get pods -o jsonpath='{.items[0].status.initContainerStatuses[0]}'";
    cluster.wait_for(status, |status| status.contains("this node has a real NVIDIA driver"));
    let slices = cluster.run("kubectl get resourceslices -o name");
    cluster.uninstall();
    cluster.run("umount --lazy /run/nvidia/driver");
    assert_eq!(slices, "");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn values_are_checked_and_the_go_charts_are_honoured() {
    let cluster = Cluster::empty();
    cluster.run("helm lint --strict charts/gpu-dra");
    let template = "helm template a charts/gpu-dra -n default --kube-version 1.34.0";
    for (value, named) in [
        ("nvidiaDriverRoots=/", "nvidiaDriverRoots"),
        ("nvidiaDriverRoot=run", "nvidiaDriverRoot"),
        ("simulation.profile=h1", "h100"),
        ("enforcement.mode=true", "audit"),
        ("mig.layout=bogus", "is no layout"),
        ("image.digest=latest", "digest"),
        ("consumableShares=half", "unlimited"),
        ("extendedResources.migProfiles={10gb}", "migProfiles"),
        ("mps.enabled=true,mps.forShares=multi-user", "needs mps.enabled and consumableShares"),
        ("repair.mode=evict,admissionPolicy.enabled=false", "needs admissionPolicy.enabled"),
        ("repair.mode=reset,featureGates.NVMLDeviceHealthCheck=false", "needs health checks"),
        ("imex.enabled=true,resources.computeDomains.enabled=true", "say who runs nvidia-imex"),
        (
            "imex.mode=hostManaged,resources.computeDomains.enabled=true,resources.computeDomains.imex.mode=driverManaged",
            "a node has one nvidia-imex",
        ),
        (
            "resources.gpus.enabled=false,resources.computeDomains.enabled=true,mps.enabled=true",
            "need the GPU plugin",
        ),
        ("hardMemoryLimits=true", "needs consumableShares"),
        (
            "mps.enabled=true,consumableShares=4,mps.forShares=multi-user",
            "set mps.shareAcrossNamespaces=true",
        ),
        ("mps.enabled=true,featureGates.MPSSupport=false", "says the opposite"),
        (
            r"mps.enabled=true,selectorLabelsOverride.'app\.kubernetes\.io/name'=gpu-dra",
            "selects the MPS pods",
        ),
        ("prometheus.rules.enabled=true,kubeletPlugin.metrics.enabled=false", "needs kubeletPlugin.metrics"),
    ] {
        assert_has(complaint_of(&mut cluster.command(&format!("{template} --set {value}"))), named);
    }

    let refusals =
        complaint_of(&mut cluster.command(&format!("{template} --set {}", NOT_HONOURED.join(","))));
    for (name, _) in NOT_HONOURED.iter().filter_map(|value| value.split_once('=')) {
        assert_has(&refusals, format!("\n- {name}"));
    }

    let with_xids = |value: &str| format!("echo '{{health: {{xids: {value}}}}}' | {template} -f -");
    assert_has(
        complaint_of(&mut cluster.command(&with_xids("[]"))),
        "an empty list would turn every XID off",
    );
    assert_eq!(
        ["", "none"].map(|value| cluster.run(&with_xids(value)).contains("UNHEALTHY_XIDS")),
        [false, true]
    );
    assert!(!cluster.run(template).contains("pre-delete"), "kubectl apply would run the clean-up");
    // Without the admission policy, nothing would confine a write to the plugin's own Node.
    let least = "--set admissionPolicy.enabled=false,kubeletPlugin.metrics.anonymousTenantLabels=true -s templates/rbac.yaml";
    let rights = cluster.run(&format!("{template} {least}"));
    assert!(
        ["nodes/status", "watch, patch", "reviews", "pods", "deployments"]
            .iter()
            .all(|right| !rights.contains(right)),
        "{rights}"
    );

    let bare_off =
        format!("echo '{{enforcement: {{mode: off}}, mps: {{forShares: off}}}}' | {template} -f -");
    assert_eq!(cluster.run(&bare_off), cluster.run(template));

    let objects = |flags: &str| cluster.run(&format!("{template} --set imex.enabled=true {flags}"));
    let has = |text: String| ["system:openshift:scc:privileged", "runAsUser"].map(|part| text.contains(part));
    assert_eq!(has(objects("")), [false, true]);
    assert_eq!(has(objects("--api-versions security.openshift.io/v1")), [true, false]);
    let runs_imex = |flags| objects(flags).contains("args: [imex-daemon]");
    assert_eq!(
        ["", "--set resources.computeDomains.imex.mode=driverManaged", "--set imex.mode=driverManaged"]
            .map(runs_imex),
        [false, false, true]
    );
    let opted_in = objects("--set 'extraDeviceNodes={gdrcopy,gds},kubeletPlugin.skipCdiCheck=true'");
    assert!(opted_in.contains("\"gdrcopy,gds\"") && opted_in.contains("SKIP_CDI_CHECK"), "{opted_in}");

    // A default request above the user's limit would make the pod invalid.
    let limited = format!("{template} --set kubeletPlugin.containers.gpus.resources.limits.memory=64Mi");
    assert_eq!([template, &limited].map(|line| cluster.run(line).contains("memory: 128Mi")), [true, false]);

    let values = repository("tests/fixtures/go-chart-values.yaml");
    assert_has(cluster.run(&format!("{template} -f {}", values.display())), "name: a-gpu-dra-mps");
    let applied = cluster.run(&format!(
        "{template} -f {} -s templates/daemonset.yaml | kubectl create --dry-run=server -o json -f -",
        values.display()
    ));
    let applied: serde_json::Value = serde_json::from_str(&applied).unwrap();
    assert_eq!(
        applied["spec"]["updateStrategy"]["rollingUpdate"],
        serde_json::json!({"maxSurge": "100%", "maxUnavailable": 0})
    );
    let pod = applied["spec"]["template"]["spec"].to_string();
    for part in [
        "/data/kubelet/plugins_registry",
        "/data/kubelet/plugins/gpu.nvidia.com",
        "MPSSupport=true",
        r#""name":"CONSUMABLE_SHARES","value":"4""#,
        "gpu-pool",
        "dedicated",
        "gpu.present",
        "high",
    ] {
        assert_has(&pod, part);
    }
    assert_has(&pod, r#""value":"/opt/a \"b\" $$(HOME)""#);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_plain_manifests_are_the_charts_and_the_server_accepts_them() {
    let cluster = Cluster::empty();
    let is_content = |line: &&str| !line.trim().is_empty();
    let (rendered, committed) = (
        cluster.run("hack/render-manifests"),
        std::fs::read_to_string(repository("deploy/gpu-dra.yaml")).unwrap(),
    );
    assert!(
        rendered.lines().filter(is_content).eq(committed.lines().filter(is_content)),
        "run hack/render-manifests > deploy/gpu-dra.yaml"
    );
    cluster.run("kubectl get namespace gpu-dra || kubectl create namespace gpu-dra");
    cluster.run("kubectl apply -f deploy/gpu-dra.yaml; kubectl -n gpu-dra rollout status daemonset/gpu-dra-kubelet-plugin --timeout=3m");
    cluster.run("kubectl delete -f deploy/gpu-dra.yaml");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn shares_need_their_feature_gate_at_the_install() {
    let mut cluster = Cluster::empty();
    let install = format!(
        "helm install gpu-dra charts/gpu-dra -n gpu-dra --create-namespace {SIMULATED} --set consumableShares=memory"
    );
    if cluster.has_gate("DRAConsumableCapacity") {
        cluster.run(&install);
    } else {
        let refusal = "feature gate DRAConsumableCapacity is off";
        assert_has(cluster.run(&format!("! {install} 2>&1")), refusal);
        cluster.uninstall();
        cluster.run(&format!("{install} --no-hooks"));
        cluster.wait_for("kubectl describe node node-1", |node| {
            node.contains("no device is published as shares")
        });
        cluster.devices(8);
    }
    cluster.uninstall();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_chart_and_the_plugin_accept_the_same_layouts() {
    let cluster = Cluster::empty();
    let program = e2e::program("gpu-dra").display().to_string();
    for (layout, is_valid) in [
        ("1G.10GB+me", true),
        ("None", true),
        (" GPU-0 = 3g.40gb, 1g.10gb * 4, ; 1=none;GPU-ab-1=2g.20gb*; 1A:00.0=7g.80gb; *=1g.10gb;", true),
        ("bogus", false),
        ("all-1g.5gb", false),
        ("first=1g.5gb", false),
        ("0=1g.5gb*0", false),
        ("0=1g.5gb*,2g.10gb", false),
        ("00=none;gpu-0=none", false),
        ("1A:00.0=none;0000:1a:00.0=none", false),
        ("1g.10gb*9,1g.10gb*9", false),
    ] {
        let chart = format!(
            "helm template a charts/gpu-dra --kube-version 1.34.0 --set-literal 'mig.layout={layout}'"
        );
        // The flags are parsed in their order, and --help ends that.
        let accepts = [chart, format!("{program} plugin --mig-layout='{layout}' --help")];
        assert_eq!(
            accepts.map(|line| cluster.command(&line).output().unwrap().status.success()),
            [is_valid; 2],
            "{layout}"
        );
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_go_charts_other_values_and_the_usual_ones_give_objects_that_the_server_accepts() {
    let cluster = Cluster::empty();
    let digest = format!("sha256:{}", "a".repeat(64));
    let created = |values: &str| {
        let template =
            format!("helm template a charts/gpu-dra -n default --kube-version 1.34.0 --set {values}");
        cluster
            .run(&format!("{template} | kubectl create --dry-run=server -o json -f -"))
            .replace([' ', '\n'], "")
    };
    let all = created(&format!(
        "resources.gpus.enabled=false,webhook.enabled=true,admissionPolicy.enabled=false,maskNvidiaDriverParams=true,\
         nvidiaCDIHookPath=/bin/hook,resourceApiVersion=resource.k8s.io/v1beta1,image.digest={digest},\
         kubeletPlugin.networkPolicy.enabled=true,kubeletPlugin.podLabels.team=a,kubeletPlugin.minReadySeconds=7,\
         controller.networkPolicy.enabled=true,controller.podLabels.team=b,controller.minReadySeconds=8,\
         resources.computeDomains.imex.mode=hostManaged,prometheus.dashboard.enabled=true"
    ));
    for part in [
        "compute-domain-plugin",
        "a-gpu-dra-configs",
        "MASK_NVIDIA_DRIVER_PARAMS",
        &format!("@{digest}"),
        r#""team":"a""#,
        r#""team":"b""#,
        r#""minReadySeconds":7"#,
        r#""minReadySeconds":8"#,
        "grafana_dashboard",
    ] {
        assert_has(&all, part);
    }
    assert_eq!(all.matches(r#"{"port":6443,"protocol":"TCP"}"#).count(), 2);
    assert!(!created("admissionPolicy.enabled=false").contains("a-gpu-dra-configs"));
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_controller_leaves_a_lost_node_after_a_minute_unless_its_tolerations_differ() {
    let cluster = Cluster::empty();
    for (tolerations, added) in [
        ("[]", 2),
        (r#"[{"operator": "Exists", "effect": "NoSchedule"}]"#, 2),
        (r#"[{"operator": "Exists", "key": "node.kubernetes.io/unreachable"}]"#, 1),
        (r#"[{"operator": "Exists"}]"#, 0),
    ] {
        let rendered = cluster.run(&format!(
            "helm template a charts/gpu-dra --kube-version 1.34.0 -s templates/controller.yaml \
             --set imex.enabled=true --set-json 'controller.tolerations={tolerations}'"
        ));
        assert_eq!(rendered.matches("tolerationSeconds: 60").count(), added, "{tolerations}");
    }
}
