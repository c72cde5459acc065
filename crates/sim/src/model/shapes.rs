//! The GPU instance profiles of each card.

/// One size of GPU instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// As `nvidia-smi` calls it.
    pub name: &'static str,
    /// The `NVML_GPU_INSTANCE_PROFILE_*` value that asks for it.
    pub index: u32,
    /// What creation takes.
    pub id: u32,
    /// How many fit at most.
    pub max: u32,
    /// The memory slices at which one can start.
    pub starts: &'static [u32],
    /// How many memory slices it takes.
    pub size: u32,
    /// Its memory.
    pub memory_mib: u64,
    /// Multiprocessors, copy engines, decoders, JPEG engines and optical flow engines.
    pub engines: [u32; 5],
}

impl Shape {
    /// Its compute slices: the 3 of `3g.20gb`.
    pub fn slices(&self) -> u32 {
        u32::from(self.name.as_bytes()[0] - b'0')
    }
}

/// The index, ID, maximum, starts and size, which whole families of cards share.
type Geometry = (u32, u32, u32, &'static [u32], u32);

const ONE: Geometry = (0, 19, 7, &[0, 1, 2, 3, 4, 5, 6], 1);
const ONE_WITH_MEDIA: Geometry = (7, 20, 1, &[0, 1, 2, 3, 4, 5, 6], 1);
const ONE_WIDE: Geometry = (9, 15, 4, &[0, 2, 4, 6], 2);
const TWO: Geometry = (1, 14, 3, &[0, 2, 4], 2);
const THREE: Geometry = (2, 9, 2, &[0, 4], 4);
const FOUR: Geometry = (3, 5, 1, &[0], 4);
const SEVEN: Geometry = (4, 0, 1, &[0], 8);

const fn shape(
    name: &'static str,
    (index, id, max, starts, size): Geometry,
    memory_mib: u64,
    engines: [u32; 5],
) -> Shape {
    Shape { name, index, id, max, starts, size, memory_mib, engines }
}

pub(super) const A100: [Shape; 7] = [
    shape("1g.5gb", ONE, 4864, [14, 1, 0, 0, 0]),
    shape("1g.5gb+me", ONE_WITH_MEDIA, 4864, [14, 1, 1, 1, 1]),
    shape("1g.10gb", ONE_WIDE, 9984, [14, 1, 1, 0, 0]),
    shape("2g.10gb", TWO, 9984, [28, 2, 1, 0, 0]),
    shape("3g.20gb", THREE, 20096, [42, 3, 2, 0, 0]),
    shape("4g.20gb", FOUR, 20096, [56, 4, 2, 0, 0]),
    shape("7g.40gb", SEVEN, 40448, [98, 7, 5, 1, 1]),
];

pub(super) const H100: [Shape; 7] = [
    shape("1g.10gb", ONE, 9984, [16, 1, 1, 1, 0]),
    shape("1g.10gb+me", ONE_WITH_MEDIA, 9984, [16, 1, 1, 1, 1]),
    shape("1g.20gb", ONE_WIDE, 20096, [26, 1, 1, 1, 0]),
    shape("2g.20gb", TWO, 20096, [32, 2, 2, 2, 0]),
    shape("3g.40gb", THREE, 40448, [60, 3, 3, 3, 0]),
    shape("4g.40gb", FOUR, 40448, [64, 4, 4, 4, 0]),
    shape("7g.80gb", SEVEN, 81152, [132, 8, 7, 7, 1]),
];

pub(super) const GB200: [Shape; 7] = [
    shape("1g.23gb", ONE, 23552, [18, 2, 1, 1, 0]),
    shape("1g.23gb+me", ONE_WITH_MEDIA, 23552, [18, 2, 1, 1, 1]),
    shape("1g.47gb", ONE_WIDE, 47104, [30, 2, 1, 1, 0]),
    shape("2g.47gb", TWO, 47104, [36, 4, 2, 2, 0]),
    shape("3g.93gb", THREE, 94720, [70, 6, 3, 3, 0]),
    shape("4g.93gb", FOUR, 94720, [72, 8, 4, 4, 0]),
    shape("7g.186gb", SEVEN, 189_440, [152, 16, 7, 7, 1]),
];

pub(super) const A30: [Shape; 5] = [
    shape("1g.6gb", (0, 14, 4, &[0, 1, 2, 3], 1), 5952, [14, 1, 1, 0, 0]),
    shape("1g.6gb+me", (7, 21, 1, &[0, 1, 2, 3], 1), 5952, [14, 1, 1, 1, 1]),
    shape("2g.12gb", (1, 5, 2, &[0, 2], 2), 11968, [28, 2, 2, 0, 0]),
    shape("2g.12gb+me", (8, 6, 1, &[0, 2], 2), 11968, [28, 2, 2, 1, 1]),
    shape("4g.24gb", (3, 0, 1, &[0], 4), 24064, [56, 4, 4, 1, 1]),
];
