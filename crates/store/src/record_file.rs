//! Reads and serialises the file that holds a claim's record.

use std::path::Path;

use model::record::{HeldDevice, Record};

use crate::envelope::{Envelope, read_bytes};
use crate::error::{Error, Unreadable};

/// Increase this only for a change that an earlier release would mishandle. Added fields need no new version.
const VERSION: u32 = 4;

/// Returns `None` if there is no such file.
pub fn read(path: &Path, uid: &str) -> Result<Option<Record>, Error> {
    let parsed = read_bytes(path)?.map(|bytes| parse(&bytes, uid)).transpose();
    parsed.map_err(|cause| Error::Record(path.into(), cause))
}

pub fn to_bytes(record: &Record) -> serde_json::Result<Vec<u8>> {
    envelope(record).to_bytes()
}

/// A record gets the lowest version whose readers handle all of its devices correctly.
fn envelope(record: &Record) -> Envelope<&Record> {
    let version = |device: &HeldDevice| match device {
        _ if device.kind.vfio().is_some() || record.fabric.is_some() => 4,
        _ if device.power.is_some() || device.hard_limit_mib().is_some() => 3,
        _ if device.has_sharing() => 2,
        _ => 1,
    };
    Envelope::new(record.devices.iter().map(version).max().unwrap_or(1), record)
}

fn parse(bytes: &[u8], uid: &str) -> Result<Record, Unreadable> {
    let record = Envelope::<Record>::parse(bytes, VERSION)?.content;
    // UUIDs are used as directory names, so they must not contain path characters.
    let is_uuid =
        |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    if record.uid != uid
        || record.devices.is_empty() && !record.salvaged
        || !record.devices.iter().all(|device| is_uuid(&device.uuid))
    {
        return Err(Unreadable::Damaged("its UID or its devices make no sense".into()));
    }
    Ok(record)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use serde_json::Value;

    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"uid":"u1","namespace":"n","name":"c","bootId":"b","devices":[
        {"request":"a/b","name":"gpu-0","uuid":"GPU-0","adminAccess":true,"shareId":"s","later":[1]},
        {"request":"c","name":"gpu-1-mig-1g5gb-19-6","uuid":"GPU-1","partition":{"placement":{"start":6,"size":1},"later":2,
         "onDemand":{"profileId":19,"stage":{"made":{"instanceId":13,"uuid":"MIG-1","nodes":[{"path":"/dev/a"}]}}}}}],
        "later":{}}"#;

    #[test]
    fn format_1_opens_whole_and_keeps_unknown_fields() {
        let record = parse(FORMAT_1.as_bytes(), "u1").unwrap();
        assert!(record.devices[0].admin_access);
        assert_eq!(
            serde_json::to_value(envelope(&record)).unwrap(),
            serde_json::from_str::<Value>(FORMAT_1).unwrap()
        );
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        assert_eq!(
            parse(br#"{"version":5,"devices":"new"}"#, "u1"),
            Err(Unreadable::Newer { found: 5, known: 4 })
        );
        assert!(matches!(parse(b"", "u1"), Err(Unreadable::Damaged(_))));
        assert!(matches!(parse(FORMAT_1.as_bytes(), "u2"), Err(Unreadable::Damaged(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_changed_byte_never_passes_for_other_devices(at in any::<prop::sample::Index>(), flip in 1..=255u8) {
            let record = parse(FORMAT_1.as_bytes(), "u1").unwrap();
            let mut bytes = to_bytes(&record).unwrap();
            prop_assert_eq!(&parse(&bytes, "u1").unwrap(), &record);
            let at = at.index(bytes.len());
            bytes[at] ^= flip;
            match parse(&bytes, "u1") {
                Ok(read) => prop_assert_eq!(read.devices, record.devices),
                Err(error) => prop_assert!(matches!(error, Unreadable::Damaged(_))),
            }
        }

        #[test]
        fn no_damage_turns_a_uuid_into_a_path(at in any::<prop::sample::Index>(), damage in "[./\"a]{1,3}") {
            let mut text = FORMAT_1.to_owned();
            text.insert_str(at.index(text.len()), &damage);
            if let Ok(record) = parse(text.as_bytes(), "u1") {
                prop_assert!(!record.devices[0].uuid.contains(['/', '.']));
            }
        }
    }
}
