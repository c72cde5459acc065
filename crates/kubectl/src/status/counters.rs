//! Shared counters: a set's total, what a device consumes from it, or what is left.

use std::collections::BTreeMap;

use api::Quantity;
use k8s_openapi::api::resource::v1::Counter;

pub type Amounts = BTreeMap<String, Quantity>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Counters {
    /// One bit for each `memory-slice-<N>` counter. These give a partition's position, and `amounts` gives its size.
    pub slots: u64,
    amounts: Amounts,
}

impl Counters {
    pub fn of(counters: BTreeMap<String, Counter>) -> Self {
        let mut all = Self::default();
        for (name, counter) in counters {
            let amount = amount(&counter.value.0);
            match slot(&name, "memory-slice-").filter(|_| amount == Quantity::from(1)) {
                Some(bit) => all.slots |= bit,
                None => drop(all.amounts.insert(name, amount)),
            }
        }
        all
    }

    pub fn covers(&self, needed: &Self) -> bool {
        needed.slots & !self.slots == 0 && self.covers_if_rearranged(needed)
    }

    /// Whether there would be room if the partitions could be moved.
    pub fn covers_if_rearranged(&self, needed: &Self) -> bool {
        let is_left = |(name, amount)| self.amounts.get(name).unwrap_or(&Quantity::ZERO) >= amount;
        needed.slots.count_ones() <= self.slots.count_ones() && needed.amounts.iter().all(is_left)
    }

    /// Subtracts `taken`. For each of its slots that is gone already, another slot is taken instead.
    pub fn take(&mut self, taken: &Self) {
        let displaced = (taken.slots & !self.slots).count_ones();
        self.slots = (0..displaced).fold(self.slots & !taken.slots, |slots, _| slots & slots.wrapping_sub(1));
        subtract(&mut self.amounts, &taken.amounts);
    }
}

/// The bit for a name such as `memory-slice-3`.
pub fn slot(name: &str, prefix: &str) -> Option<u64> {
    1_u64.checked_shl(name.strip_prefix(prefix)?.parse().ok()?)
}

/// Parses a quantity. The API server has checked the syntax, so a failure means that the value is too large.
pub fn amount(text: &str) -> Quantity {
    // Most counters are plain integers, which are far cheaper to parse.
    text.parse::<i64>().map(Quantity::from).or_else(|_| text.parse()).unwrap_or(i64::MAX.into())
}

pub fn subtract(from: &mut Amounts, taken: &Amounts) {
    for (name, left) in from {
        *left = left.saturating_sub(taken.get(name).copied().unwrap_or_default()).max(Quantity::ZERO);
    }
}
