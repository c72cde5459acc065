//! The size limits of a policy and of the BPF maps.

/// How many guards and exceptions a [`Policy`] may have in all.
pub const MAX_GUARDS: usize = 1024;

/// How many entries the rules can hold. Each level, each granted device and each exemption takes one.
pub const MAX_ENTRIES: u32 = 65_536;

/// How many distinct violations are kept between two drains. Further ones are still denied or allowed, but
/// are not recorded.
pub const MAX_VIOLATIONS: u32 = 4096;

/// How far below the root a level or an exemption may lie. Deeper cgroups inherit.
pub const MAX_DEPTH: u8 = 16;

/// How far below the top of the host's hierarchy the root may lie. With a deeper root, every grant is
/// ignored.
pub const MAX_ROOT_DEPTH: u8 = 32;
