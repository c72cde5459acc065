//! How `validate` reads files.

use serde_json::{Value, json};
use testkit::assert_has;

use crate::{gpu_dra, validate};

const SAVED: &str = "\
# Nothing but a comment
---
---
apiVersion: v1
kind: ConfigMap
data: {a: ~, b: 1.5, c: 'yes'}
---
defaults: &defaults
  strategy: MPS
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: team, name: café}
spec:
  spec:
    devices:
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                <<: *defaults
                mpsConfig:
                  defaultPerDevicePinnedMemoryLimit:
                    0: 1Gi
                    1: 2GB # as on the box
      requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]
...
";

#[test]
fn every_encoding_gives_the_same_finding_on_the_same_line() {
    let expected = "in:27: error: ResourceClaimTemplate team/café: spec.spec.devices.config[0].opaque.parameters.sharing.\
        mpsConfig.defaultPerDevicePinnedMemoryLimit.1 is \"2GB\", but must be a quantity of at least 1Mi, such as 10Gi \
        (did you mean \"2Gi\"?)\n";
    let windows = format!("\u{feff}{}", SAVED.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    for bytes in
        [SAVED.into(), windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        assert_eq!(validate(bytes, &[]), (false, expected.into()));
    }
}

#[test]
fn json_may_be_concatenated_an_array_or_a_list() {
    let pod = json!({"apiVersion": "v1", "kind": "Pod"});
    let class = json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "spec": {"selector": []}});
    let from_the_server = json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClassList", "items": [{"spec": class["spec"]}]});
    let cases = [
        (format!("{pod:#}\n{pod}{class:#}").replace("  ", "\t"), "spec.selector"),
        (format!("{pod:#}\n---\n{class:#}"), "spec.selector"),
        (format!("{:#}", json!([pod, class])), "[1].spec.selector"),
        (format!("{:#}", json!({"kind": "List", "items": [pod, class]})), "items[1].spec.selector"),
        (format!("{from_the_server:#}"), "items[0].spec.selector"),
    ];
    for (text, field) in cases {
        let report: Value = serde_json::from_str(&validate(&text, &["-o", "json"]).1).unwrap();
        let line = text.lines().position(|line| line.contains("selector")).unwrap() + 1;
        assert_eq!(
            [&report["findings"][0]["field"], &report["findings"][0]["line"]],
            [&json!(field), &json!(line)],
            "{text}"
        );
    }
}

#[test]
fn standard_input_is_read_and_one_bad_file_hides_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    testkit::write(&file, SAVED);
    let output =
        gpu_dra("validate").args(["/nonexistent", "-"]).stdin(file.reopen().unwrap()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_has(&text, "/nonexistent: error: No such file");
    assert_has(&text, "\n-:27: error: ");
    assert_has(
        String::from_utf8(output.stderr).unwrap(),
        "2 errors and 0 warnings in 1 object; 1 other skipped",
    );
}

#[test]
fn broken_and_oversized_input_is_refused_with_the_cause() {
    let doubling: String = (1..60).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let cases: [(Vec<u8>, &str); 12] = [
        ("a: 1\nb: [\n".into(), "error: cannot read the YAML"),
        ("a: 1\na: 2\n".into(), "in:2: error: cannot read the YAML: duplicate"),
        ("{\n\"a\": 1\n\"b\": 2}".into(), "in:3: error: cannot read the JSON"),
        ("just words".into(), "must be a Kubernetes object"),
        (b"name: caf\xe9".into(), "save it as UTF-8"),
        (vec![b' '; (8 << 20) + 1], "larger than 8 MiB"),
        ("{}".repeat(30_000).into(), "more than 20000 objects"),
        (json!(vec![1; 30_000]).to_string().into(), "more than 20000 objects"),
        ("[".repeat(100_000).into(), "cannot read the JSON: recursion limit"),
        ("- ".repeat(100_000).into(), "cannot read the YAML"),
        (format!("a0: &a0 x\n{doubling}").into(), "cannot read the YAML"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(100)).into(), "cannot read the YAML"),
    ];
    for (content, cause) in cases {
        let (is_valid, output) = validate(content, &[]);
        assert!(!is_valid, "{cause}");
        assert_has(output, cause);
    }
}

#[test]
fn nothing_to_check_does_not_pass_in_silence() {
    assert_has(validate("# nothing\n---\n", &[]).1, "in: warning: the file has no documents");
    assert_has(validate("apiVersion: resource.k8s.io/v1\nkind: Ｃｌａｉｍ", &[]).1, "must be a kind");
}

#[test]
fn a_file_cannot_write_to_the_terminal() {
    let class = json!({"kind": "DeviceClass", "metadata": {"name": "\u{1b}[2J\u{9b}"}});
    assert_has(validate(class.to_string(), &[]).1, r"DeviceClass \u001b[2J\u009b: apiVersion is missing");
}
