//! The power limit and the locked clocks that a claim asks for.

use crate::fields::Field;

/// Far above any card's range, so that a value in the wrong unit is refused without a GPU.
const MAX_WATTS: u32 = 10_000;
const MAX_MHZ: u32 = 100_000;

/// The default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PowerConfig {
    /// `powerLimitWatts`
    pub limit_watts: Option<u32>,
    /// `lockedClocks.graphicsMHz`: the lowest and the highest clock.
    pub graphics_mhz: Option<(u32, u32)>,
    /// `lockedClocks.memoryMHz`: the lowest and the highest clock.
    pub memory_mhz: Option<(u32, u32)>,
}

pub(crate) fn decode(limit: Field, clocks: Field) -> PowerConfig {
    let clocks = clocks.present().and_then(|clocks| clocks.fields(["graphicsMHz", "memoryMHz"]));
    let [graphics_mhz, memory_mhz] =
        clocks.map_or([None; 2], |both| both.map(|clock| range(clock.present()?)));
    PowerConfig {
        limit_watts: limit.present().and_then(|limit| number(&limit, MAX_WATTS, "watts")),
        graphics_mhz,
        memory_mhz,
    }
}

/// One number stands for both ends.
fn range(clock: Field) -> Option<(u32, u32)> {
    if !clock.value.is_object() {
        return number(&clock, MAX_MHZ, "MHz").map(|mhz| (mhz, mhz));
    }
    let [min, max] = clock.fields(["min", "max"])?.map(|end| number(&end, MAX_MHZ, "MHz"));
    let (min, max) = min.zip(max)?;
    if min > max {
        clock.report(format!("has a min of {min}, which is above its max of {max}; swap them"));
    }
    Some((min, max))
}

fn number(field: &Field, max: u32, unit: &str) -> Option<u32> {
    field.read(&format!("a whole number of {unit} from 1 to {max}, without a unit or quotes"), |value| {
        value.as_f64()?.to_string().parse().ok().filter(|number| (1..=max).contains(number))
    })
}
