use api::{Quantity, QuantityError};
use proptest::prelude::*;

fn quantity(text: &str) -> Quantity {
    text.parse().unwrap()
}

#[test]
fn every_spelling_has_its_exact_value() {
    let cases = [
        ("1024Mi", "1Gi"),
        ("1.5Gi", "1536Mi"),
        ("+.5Ki", "512"),
        ("2.", "2"),
        ("-0", "0"),
        ("1k", "1000"),
        ("12e-1", "1.2"),
        ("1E3", "1000"),
        ("1E", "976562500000000Ki"),
        ("-1500m", "-1.5"),
        ("0.1n", "0.000000001"),
        ("-1e-2000000000", "-0.000000001"),
        ("0e2000000000", "0"),
        ("9223372036854775807", "9223372036854775807"),
        ("0.000000000000000000867361737988403547205962240695953369140625Ei", "1"),
    ];
    for (text, canonical) in cases {
        assert_eq!(quantity(text).to_string(), canonical, "{text}");
    }
}

#[test]
fn other_text_is_refused_with_the_reason() {
    let cases = [
        (QuantityError::Number, &["", "Gi", ".", "--1", " 1", "١"][..]),
        (QuantityError::Suffix, &["1GB", "1K", "1 Gi", "1e", "1.2.3", "1e1.5", "1e99999999999"]),
        (QuantityError::TooLarge, &["8Ei", "9223372036854775807.1", "1e2000000000"]),
    ];
    for (error, texts) in cases {
        texts.iter().for_each(|text| assert_eq!(text.parse::<Quantity>(), Err(error), "{text}"));
    }
}

#[test]
fn arithmetic_rounds_up_and_stays_in_range() {
    assert_eq!(["1.1", "0", "-1n"].map(|text| quantity(text).units()), [Some(2), Some(0), None]);
    let most = Quantity::from(i64::MAX);
    assert_eq!((most.saturating_add(most), most.saturating_sub(most)), (most, Quantity::ZERO));
    assert_eq!(quantity("1025Ki").next_multiple_of(quantity("1Mi")), Some(quantity("2Mi")));
    assert_eq!([most.next_multiple_of(quantity("1Mi")), most.next_multiple_of(Quantity::ZERO)], [None, None]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn it_agrees_with_integer_arithmetic(thousandths in 0_u64..1 << 40, steps in 0_usize..7) {
        let suffix = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][steps];
        let parsed = format!("{}.{:03}{suffix}", thousandths / 1000, thousandths % 1000).parse::<Quantity>();
        let expected = (u128::from(thousandths) << (10 * steps)).div_ceil(1000);
        prop_assert_eq!(parsed.ok().and_then(Quantity::units).map(u128::from), (expected < 1 << 63).then_some(expected));
    }

    #[test]
    fn what_parses_survives_printing(text in "[-+]?[0-9]{0,22}\\.?[0-9]{0,40}([numkMGTPE]i?|[eE]-?[0-9]{1,11}|\\PC)?") {
        if let Ok(parsed) = text.parse::<Quantity>() {
            prop_assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }
}
