//! Runs the bytecode in an interpreter, with stand-ins for the kernel's functions.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::*;
use crate::keys::{ENTRY_SIZE, Entry, VIOLATION_SIZE};
use crate::{Device, Violation};

const MAPS: Maps = Maps { entries: 3, violations: 4 };
const ROOT: u64 = 0x8000_0001_8000_0002;
const POD: u64 = 10;
const CONTAINER: u64 = 11;
const STEP: u64 = 12;
const GPUS: [Device; 2] = [Device::character(195, 0), Device::character(195, 1)];

const MKNOD: u32 = 1;
const READ: u32 = 2;
const WRITE: u32 = 4;

/// What the kernel's functions see.
#[derive(Clone, Default)]
struct Kernel {
    /// The caller's cgroup, and those above it, from the top.
    ancestry: Vec<u64>,
    entries: Vec<[u8; ENTRY_SIZE]>,
    violations: Vec<Violation>,
}

thread_local!(static KERNEL: RefCell<Kernel> = RefCell::default());

/// The interpreter passes addresses in this process.
fn read<const N: usize>(address: u64) -> [u8; N] {
    let mut bytes = [0; N];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut bytes, address).unwrap();
    bytes
}

fn call(function: Function, first: u64, second: u64) -> u64 {
    KERNEL.with_borrow_mut(|kernel| match function {
        Function::MapLookup => {
            assert_eq!(first.try_into(), Ok(MAPS.entries));
            kernel.entries.contains(&read(second)).into()
        }
        Function::MapUpdate => {
            assert_eq!(first.try_into(), Ok(MAPS.violations));
            kernel.violations.push(Violation::parse(&read::<VIOLATION_SIZE>(second)).unwrap());
            0
        }
        Function::CurrentCgroup => *kernel.ancestry.last().unwrap(),
        Function::CurrentAncestorCgroup => {
            *kernel.ancestry.get(usize::try_from(first).unwrap()).unwrap_or(&0)
        }
    })
}

struct Case {
    policy: Policy,
    kernel: Kernel,
}

impl Case {
    /// A process three cgroups below the root, with all of major 195 guarded but for minor 255.
    fn new(entries: &[(u64, Entry)]) -> Self {
        let guards = vec![Guard::Major { kind: Kind::Character, major: 195, except: vec![255] }];
        let entries = entries.iter().map(|(cgroup, entry)| entry.key(CgroupId(*cgroup))).collect();
        let kernel =
            Kernel { ancestry: vec![1, ROOT, POD, CONTAINER, STEP], entries, violations: Vec::new() };
        Self { policy: Policy { mode: Mode::Enforce, guards }, kernel }
    }

    fn allows(&mut self, access: u32, device: Device) -> bool {
        let code = compile(&self.policy, CgroupId(ROOT), MAPS).unwrap();
        let mut request =
            [access << 16 | device.kind as u32, device.major, device.minor].map(u32::to_ne_bytes);
        let mut machine = rbpf::EbpfVmRaw::new(Some(code.as_flattened())).unwrap();
        macro_rules! provide {
            ($($function:ident),*) => {$(
                let stand_in = |first, second, _, _, _| call(Function::$function, first, second);
                machine.register_helper(Function::$function as u32, stand_in).unwrap();
            )*};
        }
        provide!(MapLookup, MapUpdate, CurrentCgroup, CurrentAncestorCgroup);
        KERNEL.set(self.kernel.clone());
        let verdict = machine.execute_program(request.as_flattened_mut()).unwrap();
        self.kernel = KERNEL.take();
        verdict == 1
    }

    fn gpus(&mut self) -> [bool; 2] {
        GPUS.map(|gpu| self.allows(READ | WRITE, gpu))
    }
}

fn level(cgroup: u64, gpus: &[usize]) -> Vec<(u64, Entry)> {
    gpus.iter()
        .map(|gpu| Entry::Grant(GPUS[*gpu]))
        .chain([Entry::Level])
        .map(|entry| (cgroup, entry))
        .collect()
}

#[test]
fn only_guarded_devices_need_a_grant() {
    let mut case = Case::new(&[]);
    let disk = Device { kind: Kind::Block, major: u32::MAX, minor: 1 << 31 };
    case.policy.guards.push(Guard::Device(disk));
    for guarded in [GPUS[0], Device::character(195, 254), disk] {
        assert!(!case.allows(READ, guarded) && !case.allows(WRITE, guarded), "{guarded}");
    }
    let near_misses = [
        Device::character(195, 255),
        Device::character(196, 0),
        Device { kind: Kind::Block, ..GPUS[0] },
        Device { kind: Kind::Character, ..disk },
        Device { minor: 0, ..disk },
    ];
    near_misses.into_iter().for_each(|device| assert!(case.allows(READ, device), "{device}"));
}

#[test]
fn making_a_node_or_asking_if_it_exists_is_no_violation() {
    let mut case = Case::new(&[]);
    assert!(case.allows(MKNOD, GPUS[0]) && case.allows(0, GPUS[0]));
    assert_eq!(case.kernel.violations, []);
}

#[test]
fn a_lower_level_inherits_and_can_only_narrow() {
    let gpus = |levels: &[Vec<_>]| Case::new(&levels.concat()).gpus();
    assert_eq!(gpus(&[]), [false, false]);
    assert_eq!(gpus(&[level(POD, &[0, 1])]), [true, true]);
    assert_eq!(gpus(&[level(CONTAINER, &[1])]), [false, true]);
    assert_eq!(gpus(&[level(POD, &[0, 1]), level(STEP, &[1])]), [false, true]);
    assert_eq!(gpus(&[level(POD, &[0]), level(CONTAINER, &[0, 1])]), [true, false]);
    assert_eq!(gpus(&[level(POD, &[0, 1]), level(CONTAINER, &[])]), [false, false]);
    assert_eq!(gpus(&[level(1, &[0]), level(ROOT, &[0]), level(99, &[0])]), [false, false]);
}

#[test]
fn an_exemption_overrides_the_levels_below_it_but_not_those_above() {
    let exempt = vec![(CONTAINER, Entry::Exempt)];
    assert_eq!(
        Case::new(&[exempt.clone(), level(CONTAINER, &[]), level(STEP, &[])].concat()).gpus(),
        [true, true]
    );
    assert_eq!(Case::new(&[exempt, level(POD, &[1])].concat()).gpus(), [false, true]);
}

#[test]
fn both_modes_record_a_violation_and_only_one_denies() {
    for (mode, denied) in [(Mode::Audit, false), (Mode::Enforce, true)] {
        let mut case = Case::new(&level(CONTAINER, &[0]));
        case.policy.mode = mode;
        assert_eq!(case.gpus(), [true, !denied]);
        let lineage = [POD, CONTAINER, STEP].map(CgroupId).into();
        assert_eq!(
            case.kernel.violations,
            [Violation { cgroup: CgroupId(STEP), lineage, device: GPUS[1], denied }]
        );
    }
}

#[test]
fn the_limits_on_depth_are_exact_and_grant_nothing_beyond() {
    let is_granted = |above_root: u8, below_root: u8| {
        let mut case = Case::new(&level(CONTAINER, &[0]));
        let others = |count: u8| vec![99; count.into()];
        case.kernel.ancestry =
            [others(above_root), vec![ROOT], others(below_root - 1), vec![CONTAINER, STEP]].concat();
        case.allows(READ, GPUS[0])
    };
    assert!(is_granted(0, 1) && is_granted(MAX_ROOT_DEPTH, MAX_DEPTH));
    assert!(!is_granted(MAX_ROOT_DEPTH + 1, 1) && !is_granted(0, MAX_DEPTH + 1));
}

#[test]
fn a_policy_over_the_limit_is_refused() {
    let except = vec![0; MAX_GUARDS];
    let policy =
        Policy { mode: Mode::Audit, guards: vec![Guard::Major { kind: Kind::Block, major: 1, except }] };
    assert!(matches!(compile(&policy, CgroupId(ROOT), MAPS), Err(Error::TooManyGuards(1025))));
}
