//! Compiles a policy into the program that the kernel runs on each access to a device.

mod assembler;
#[cfg(test)]
mod tests;

use std::os::fd::RawFd;

use self::assembler::Register::{self, Frame, R0, R1, R2, R3, R4, R6, R7, R8, R9};
use self::assembler::Test::{Equal, Equal32, Less, Unequal, Unequal32};
use self::assembler::Width::{U32, U64};
use self::assembler::{Assembler, Function, Label};
use crate::limits::{MAX_DEPTH, MAX_GUARDS, MAX_ROOT_DEPTH};
use crate::{CgroupId, Error, Guard, Kind, Mode, Policy, keys, sys};

// Offsets in the kernel's `bpf_cgroup_dev_ctx`. Its first field has the access type in the high 16 bits, and
// the device's kind in the low 16 bits.
const ACCESS_AND_KIND: i16 = 0;
const MAJOR: i16 = 4;
const MINOR: i16 = 8;
const KIND_MASK: i32 = 0xffff;
const READ_OR_WRITE: i32 = 0b110 << 16;

const REQUEST: Register = R6;
/// How far the root's children lie below the top of the hierarchy.
const FIRST_DEPTH: Register = R7;
/// How many cgroups below the root have been passed.
const STEP: Register = R8;
const IS_GRANTED: Register = R9;

// Stack offsets of two map keys. The device key is used to look up a grant, and is then extended into a
// violation's key.
const DEVICE_KEY: i16 = -64;
const TAG_KEY: i16 = -96;

/// The descriptors of the maps.
#[derive(Clone, Copy)]
pub(crate) struct Maps {
    pub(crate) entries: RawFd,
    pub(crate) violations: RawFd,
}

pub(crate) fn compile(policy: &Policy, root: CgroupId, maps: Maps) -> Result<Vec<[u8; 8]>, Error> {
    let too_large = Error::TooManyGuards(policy.size());
    if policy.size() > MAX_GUARDS {
        return Err(too_large);
    }
    let mut code = Assembler::default();
    let (allow, violation) = (code.label(), code.label());
    code.set(REQUEST, R1);
    leave_unless_guarded(&mut code, &policy.guards, allow);
    start_keys(&mut code);
    find_root(&mut code, root, violation);
    walk_levels(&mut code, maps.entries, allow, violation);

    code.place(violation);
    let denies = policy.mode == Mode::Enforce;
    record(&mut code, maps.violations, denies);
    code.exit_with((!denies).into());
    code.place(allow);
    code.exit_with(1);
    code.finish().ok_or(too_large)
}

fn leave_unless_guarded(code: &mut Assembler, guards: &[Guard], allow: Label) {
    code.load_u32(R0, REQUEST, ACCESS_AND_KIND);
    code.and(R0, READ_OR_WRITE);
    code.jump_if(R0, Equal, 0, allow);

    let guarded = code.label();
    for guard in guards {
        let next = code.label();
        match guard {
            Guard::Device(device) => {
                match_driver(code, device.kind, device.major, next);
                code.jump_if(R0, Unequal32, device.minor.cast_signed(), next);
            }
            Guard::Major { kind, major, except } => {
                match_driver(code, *kind, *major, next);
                except.iter().for_each(|minor| code.jump_if(R0, Equal32, minor.cast_signed(), next));
            }
        }
        code.jump(guarded);
        code.place(next);
    }
    // This jump is always taken. It is conditional because, with no guards, the verifier would otherwise
    // refuse the rest of the program as unreachable.
    code.set(R0, 0);
    code.jump_if(R0, Equal, 0, allow);
    code.place(guarded);
}

/// Jumps to `otherwise` unless the kind and major match, and leaves the minor in `R0`. Reloading each field
/// keeps the verifier's work linear in the number of guards.
fn match_driver(code: &mut Assembler, kind: Kind, major: u32, otherwise: Label) {
    code.load_u32(R0, REQUEST, MAJOR);
    code.jump_if(R0, Unequal32, major.cast_signed(), otherwise);
    load_kind(code);
    code.jump_if(R0, Unequal32, kind as i32, otherwise);
    code.load_u32(R0, REQUEST, MINOR);
}

fn load_kind(code: &mut Assembler) {
    code.load_u32(R0, REQUEST, ACCESS_AND_KIND);
    code.and(R0, KIND_MASK);
}

fn start_keys(code: &mut Assembler) {
    load_kind(code);
    code.store(U32, field(DEVICE_KEY, keys::TAG), R0);
    for (source, offset) in [(MAJOR, keys::MAJOR), (MINOR, keys::MINOR)] {
        code.load_u32(R0, REQUEST, source);
        code.store(U32, field(DEVICE_KEY, offset), R0);
        code.store(U32, field(TAG_KEY, offset), 0);
    }
}

/// The kernel counts depth from the top of the hierarchy, which a process in a cgroup namespace cannot see.
/// So the program finds the root's depth at run time.
fn find_root(code: &mut Assembler, root: CgroupId, too_deep: Label) {
    let (again, found) = (code.label(), code.label());
    code.set(FIRST_DEPTH, 0);
    code.place(again);
    load_ancestor(code, 0);
    code.add(FIRST_DEPTH, 1);
    code.set_u64(R1, root.0);
    code.jump_if(R0, Equal, R1, found);
    code.jump_if(FIRST_DEPTH, Less, i32::from(MAX_ROOT_DEPTH) + 1, again);
    code.jump(too_deep);
    code.place(found);
}

/// Checks each cgroup from below the root down to the caller's. Falls through if none of them is a level.
fn walk_levels(code: &mut Assembler, entries: RawFd, allow: Label, violation: Label) {
    let (again, next, end) = (code.label(), code.label(), code.label());
    code.set(STEP, 0);
    code.set(IS_GRANTED, 0);
    code.place(again);
    load_ancestor(code, STEP);
    code.jump_if(R0, Equal, 0, end);
    code.store(U64, field(DEVICE_KEY, keys::CGROUP), R0);
    code.store(U64, field(TAG_KEY, keys::CGROUP), R0);

    look_up_tag(code, entries, keys::EXEMPT_TAG);
    code.jump_if(R0, Unequal, 0, allow);
    look_up_tag(code, entries, keys::LEVEL_TAG);
    code.jump_if(R0, Equal, 0, next);
    look_up(code, entries, DEVICE_KEY);
    code.jump_if(R0, Equal, 0, violation);
    code.set(IS_GRANTED, 1);

    code.place(next);
    code.add(STEP, 1);
    code.jump_if(STEP, Less, i32::from(MAX_DEPTH), again);
    code.place(end);
    code.jump_if(IS_GRANTED, Unequal, 0, allow);
}

fn record(code: &mut Assembler, violations: RawFd, denied: bool) {
    code.call(Function::CurrentCgroup);
    code.store(U64, field(DEVICE_KEY, keys::CGROUP), R0);
    code.store(U32, field(DEVICE_KEY, keys::DENIED), i32::from(denied));
    for step in 0..keys::LINEAGE_LENGTH {
        load_ancestor(code, i32::from(step));
        code.store(U64, field(DEVICE_KEY, keys::LINEAGE + 8 * step), R0);
    }
    code.set_map(R1, violations);
    point_at(code, R2, DEVICE_KEY);
    // The map's one-byte value is never read, so any readable address serves.
    point_at(code, R3, DEVICE_KEY);
    code.set(R4, i32::from(sys::ONLY_IF_ABSENT));
    code.call(Function::MapUpdate);
}

/// Leaves in `R0` the ID of the caller's ancestor at `FIRST_DEPTH + step`, or 0 below the caller.
fn load_ancestor(code: &mut Assembler, step: impl Into<assembler::Operand>) {
    code.set(R1, FIRST_DEPTH);
    code.add(R1, step);
    code.call(Function::CurrentAncestorCgroup);
}

fn look_up_tag(code: &mut Assembler, entries: RawFd, tag: u32) {
    code.store(U32, field(TAG_KEY, keys::TAG), tag.cast_signed());
    look_up(code, entries, TAG_KEY);
}

fn look_up(code: &mut Assembler, map: RawFd, key: i16) {
    code.set_map(R1, map);
    point_at(code, R2, key);
    code.call(Function::MapLookup);
}

fn point_at(code: &mut Assembler, target: Register, key: i16) {
    code.set(target, Frame);
    code.add(target, i32::from(key));
}

fn field(key: i16, offset: u8) -> i16 {
    key + i16::from(offset)
}
