use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::*;

/// `$A` and `$C` stand for the driver's attributes and capacities. The device has only what the selector's words name.
fn outcome(short: &str) -> Result<bool, String> {
    let source = short
        .replace("$A", "device.attributes['gpu.nvidia.com']")
        .replace("$C", "device.capacity['gpu.nvidia.com']");
    let selector = Selector::parse(&source)?;
    let device = json!({
        "name": "gpu-0",
        "attributes": {
            "productName": {"string": "NVIDIA H100"}, "driverVersion": {"version": "580.95.5"}, "list": {"ints": [1]},
            "resource.kubernetes.io/numaNode": {"int": 1},
        },
        "capacity": {"memory": {"value": "80Gi"}},
    });
    let wanted = |name: &str| selector.words().any(|word| word == name);
    selector.selects(&Subject::of("gpu.nvidia.com", &serde_json::from_value(device).unwrap(), wanted))
}

#[test]
fn kubernetes_functions_have_their_meaning() {
    let truths = [
        "device.driver == 'gpu.nvidia.com' && !device.allowMultipleAllocations",
        "$A.productName.lowerAscii().matches('^.*h1[0-9]+$')",
        "$A['productName'].startsWith('NV') && $A.productName.endsWith('100') && $A.productName.contains(' ')",
        "$A.driverVersion.isGreaterThan(semver('580.100.0')) == false && $A.driverVersion.major() >= 580",
        "$C.memory.compareTo(quantity('81920Mi')) == 0 && $C.memory.compareTo(quantity('1Ti')) == -1",
        "$C.memory.isLessThan(quantity('86G')) && $C.memory == quantity('80Gi')",
        "device.attributes['resource.kubernetes.io'].numaNode in [0, 1]",
        "has($A.productName) && !has($A.numaNode) && !('profile' in $A) && !has(device.attributes['x.io'].a)",
        "cel.bind(gpu, $A, has(gpu.profile) ? false : gpu.productName != '')",
        "['A100', 'H100'].exists(name, $A.productName.contains(name)) && [1, 2].all(n, n > 0)",
        "$A.missing == 1 || true",
    ];
    for source in truths {
        assert_eq!((outcome(source), outcome(&format!("!({source})"))), (Ok(true), Ok(false)), "{source}");
    }
}

#[test]
fn what_is_wrong_or_unknown_gets_no_answer() {
    let loops = "[1, 2, 3, 4].all(n, ".repeat(12) + "true" + &")".repeat(12);
    let cases = [
        ("$A.profil == '1g.5gb' && true", "no attribute gpu.nvidia.com/profil"),
        ("$A.driverVersion == '580.95.5'", "comparing values of these types"),
        ("$C.memory > quantity('1Gi')", "this use of >"),
        ("$A.driverVersion.isLessThan(semver('8.0'))", "no version of three parts"),
        ("$A.productName.reverse() == ''", "this use of reverse"),
        ("'productname'.lowerAscii() in $A", "this use of in"),
        ("$A.list == 1", "the value of gpu.nvidia.com/list"),
        ("$A.productName.matches('(')", "this pattern"),
        ("$A.productName", "neither true nor false"),
        ("1 ==", "at 1:"),
        (&loops, "so large an expression"),
        (&("1".to_owned() + &"+1".repeat(5000)), "so large an expression"),
        (&"(".repeat(10_000), "recursion"),
        (&" ".repeat(11_000), "10 KiB"),
    ];
    for (source, cause) in cases {
        testkit::assert_has(outcome(source).unwrap_err(), cause);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

    #[test]
    fn any_text_that_has_an_answer_has_the_opposite_one_when_negated(
        source in r#"(true|false|\$A|\.productName|has\(|\.all\(|x,|[-()\[\]!?:.'"\\1é{}]|&&|\|\||==| in |\PC){1,6}"#,
    ) {
        if let Ok(answer) = outcome(&source) {
            prop_assert_eq!(outcome(&format!("!({source}\n)")), Ok(!answer));
        }
    }
}
