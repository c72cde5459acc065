//! The driver's records in `/dev/kmsg`. Unlike NVML's events, the log has every XID, including those from
//! before the plugin started.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::types::PciAddress;

/// The kernel refuses a read that is too small for the next record.
const MAX_RECORD_BYTES: u64 = 8192;
/// Bounds one `read`, so that a flood of messages can't block the caller forever.
const MAX_RECORDS_AT_ONCE: usize = 200_000;
/// The priorities of the kernel facility. User space can write only higher ones, so it can't forge these
/// records.
const KERNEL_PRIORITIES: std::ops::Range<u32> = 0..8;

/// What the driver has logged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Logged {
    /// The module was loaded.
    DriverLoad,
    /// An XID error.
    Xid {
        /// The GPU's PCI address.
        address: PciAddress,
        /// The GPU instance that the driver attributes the error to.
        instance_id: Option<u32>,
        /// The XID number.
        code: u64,
    },
}

/// A reader of the kernel log, which starts at the oldest record.
pub struct KernelLog(BufReader<File>);

impl KernelLog {
    /// Reading `/dev/kmsg` may need `CAP_SYSLOG`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file =
            rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(BufReader::with_capacity(2 * 8192, file.into())))
    }

    /// The driver's records since the last call, each with its sequence number. Never blocks.
    pub fn read(&mut self) -> io::Result<Vec<(u64, Logged)>> {
        let (mut found, mut line) = (Vec::new(), Vec::new());
        for _ in 0..MAX_RECORDS_AT_ONCE {
            line.clear();
            match (&mut self.0).take(MAX_RECORD_BYTES).read_until(b'\n', &mut line).map_err(|e| (e.kind(), e))
            {
                Ok(0) | Err((ErrorKind::WouldBlock, _)) => break,
                Ok(_) => found.extend(parse(&String::from_utf8_lossy(&line))),
                // Records were overwritten, and the next read gives the oldest that is left.
                Err((ErrorKind::BrokenPipe, _)) => {}
                Err((_, error)) => return Err(error),
            }
        }
        Ok(found)
    }
}

/// Matches only the start of a message, because the process name later in it is chosen by the workload and
/// could imitate an XID.
fn parse(record: &str) -> Option<(u64, Logged)> {
    let (header, message) = record.split_once(';')?;
    let mut fields = header.split(',');
    fields.next()?.parse().ok().filter(|priority| KERNEL_PRIORITIES.contains(priority))?;
    let sequence = fields.next()?.parse().ok()?;
    if message.starts_with("NVRM: loading NVIDIA") {
        return Some((sequence, Logged::DriverLoad));
    }
    let (place, rest) = message.strip_prefix("NVRM: Xid (PCI:")?.split_once("): ")?;
    let mut words = place.split(' ');
    let address = format!("{}.0", words.next()?).parse().ok()?;
    let instance_id = words.find_map(|word| word.strip_prefix("GPU-I:")?.parse().ok());
    let code = rest.split([',', '\n']).next()?.parse().ok()?;
    Some((sequence, Logged::Xid { address, instance_id, code }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Set `XID_LINES` to a file of real `dmesg` lines to check those too.
    #[test]
    fn each_form_of_the_line_is_understood() {
        let forms = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, gone\n\
                     NVRM: Xid (PCI:0019:01:1f GPU-I:13 GPU-CI:00): 94, pid=7, name=python, contained\n";
        let real = std::env::var("XID_LINES").map(|path| std::fs::read_to_string(path).unwrap());
        for line in forms.lines().chain(real.iter().flat_map(|text| text.lines())) {
            let message = &line[line.find("NVRM").unwrap()..];
            let Some((9, Logged::Xid { address, code, .. })) = parse(&format!("4,9,1,-;{message}\n")) else {
                panic!("{line}");
            };
            assert!(line.contains(&address.to_string()[..10]) && line.contains(&format!("): {code},")));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_kernels_own_start_of_a_message_counts(
            priority in 0..32u32, bus: u8, instance_id in prop::option::of(0..15u32), code in 1..200u64, name in ".{0,20}",
        ) {
            let place = instance_id.map(|id| format!(" GPU-I:{id:02} GPU-CI:00")).unwrap_or_default();
            let forged = "NVRM: Xid (PCI:0000:01:00): 79, ";
            let message = format!("NVRM: Xid (PCI:0000:{bus:02x}:00{place}): {code}, name={name};{forged}");
            let address = format!("0000:{bus:02x}:00.0").parse().unwrap();
            let expected = (priority < 8).then_some((5, Logged::Xid { address, instance_id, code }));
            prop_assert_eq!(parse(&format!("{priority},5,1,-;{message}")), expected);
            prop_assert_eq!(parse(&format!("4,5,1,-;x{name}{forged}")), None);
        }
    }
}
