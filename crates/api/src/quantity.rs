//! Kubernetes quantities as numbers, so that `1Gi` equals `1024Mi`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const DECIMALS: u8 = 9;
const NANOS_PER_UNIT: i128 = 10_i128.pow(DECIMALS as u32);
const MAX_NANOS: i128 = i64::MAX as i128 * NANOS_PER_UNIT;

const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [(&str, i32); 9] =
    [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];

/// An exact amount between −(2⁶³ − 1) and 2⁶³ − 1. As in Kubernetes, digits below 10⁻⁹ round away from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Quantity {
    nanos: i128,
}

/// Why a string is not a [`Quantity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    /// It does not start with a decimal number.
    #[error("a quantity starts with a number, as in 10Gi")]
    Number,
    /// The number is followed by something other than a suffix or an exponent.
    #[error("a quantity's suffix is one of Ki, Mi, Gi, Ti, Pi, Ei, n, u, m, k, M, G, T, P and E")]
    Suffix,
    /// It is out of range.
    #[error("a quantity must be below 8Ei")]
    TooLarge,
}

impl Quantity {
    /// Zero.
    pub const ZERO: Self = Self { nanos: 0 };

    /// Rounded up to whole units, such as bytes. `None` if it is negative.
    pub fn units(self) -> Option<u64> {
        u64::try_from(u128::try_from(self.nanos).ok()?.div_ceil(NANOS_PER_UNIT.unsigned_abs())).ok()
    }

    /// The sum, clamped to the valid range.
    pub fn saturating_add(self, other: Self) -> Self {
        Self { nanos: (self.nanos + other.nanos).clamp(-MAX_NANOS, MAX_NANOS) }
    }

    /// The difference, clamped to the valid range.
    pub fn saturating_sub(self, other: Self) -> Self {
        self.saturating_add(Self { nanos: -other.nanos })
    }

    /// Rounds up to a multiple of `step`. `None` if the result is out of range, or `step` is not positive.
    pub fn next_multiple_of(self, step: Self) -> Option<Self> {
        let nanos = (step.nanos > 0).then(|| self.nanos + (-self.nanos).rem_euclid(step.nanos))?;
        (nanos <= MAX_NANOS).then_some(Self { nanos })
    }
}

impl From<i64> for Quantity {
    fn from(units: i64) -> Self {
        Self { nanos: (i128::from(units) * NANOS_PER_UNIT).max(-MAX_NANOS) }
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        if whole.is_empty() && fraction.is_empty() {
            return Err(QuantityError::Number);
        }
        let (factor, exponent) = scale(suffix).ok_or(QuantityError::Suffix)?;
        let digits = multiply(whole.bytes().chain(fraction.bytes()), factor);
        let lowest_power = i128::from(exponent) + i128::from(DECIMALS) - fraction.len() as i128;

        let (mut nanos, mut has_remainder) = (0_i128, false);
        for (power, digit) in (lowest_power..).zip(digits).filter(|(_, digit)| *digit != 0) {
            if power < 0 {
                has_remainder = true;
                continue;
            }
            let place = u32::try_from(power).ok().and_then(|power| 10_i128.checked_pow(power));
            nanos += digit * place.filter(|place| *place <= MAX_NANOS).ok_or(QuantityError::TooLarge)?;
        }
        nanos += i128::from(has_remainder);
        if nanos > MAX_NANOS { Err(QuantityError::TooLarge) } else { Ok(Self { nanos: sign * nanos }) }
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The factor and the power of ten that a suffix stands for.
fn scale(suffix: &str) -> Option<(i128, i32)> {
    if let Some(steps) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((1 << (10 * steps), 0));
    }
    let named = DECIMAL_SUFFIXES.iter().find(|(known, _)| *known == suffix).map(|(_, power)| *power);
    Some((1, named.or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok())?))
}

/// Long multiplication, since a number may have more digits than any integer type. The lowest digit comes first.
fn multiply(digits: impl DoubleEndedIterator<Item = u8>, factor: i128) -> impl Iterator<Item = i128> {
    let (mut digits, mut carry) = (digits.rev().fuse(), 0);
    std::iter::from_fn(move || {
        let product = digits.next().map(|digit| i128::from(digit - b'0') * factor);
        let sum = product.or((carry > 0).then_some(0))? + carry;
        carry = sum / 10;
        Some(sum % 10)
    })
}

/// Prints the quantity with the largest binary suffix that keeps it exact.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.nanos < 0 { "-" } else { "" };
        let (units, fraction) = (self.nanos.abs() / NANOS_PER_UNIT, self.nanos.abs() % NANOS_PER_UNIT);
        if fraction != 0 {
            return write!(f, "{sign}{units}.{}", format!("{fraction:09}").trim_end_matches('0'));
        }
        let steps = if units == 0 { 0 } else { units.trailing_zeros() / 10 };
        write!(f, "{sign}{}{}", units >> (10 * steps), BINARY_SUFFIXES[steps as usize])
    }
}

impl TryFrom<String> for Quantity {
    type Error = QuantityError;

    fn try_from(text: String) -> Result<Self, QuantityError> {
        text.parse()
    }
}

impl From<Quantity> for String {
    fn from(quantity: Quantity) -> Self {
        quantity.to_string()
    }
}
