//! Quantities, spelled as the API server stores them.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// `bytes` with the largest binary suffix that loses nothing, such as `80Gi` or `81559Mi`.
pub fn binary_quantity(bytes: u64) -> Quantity {
    const SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let steps = if bytes == 0 { 0 } else { bytes.trailing_zeros() / 10 };
    Quantity(format!("{}{}", bytes >> (10 * steps), SUFFIXES[steps as usize]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_suffix_is_the_largest_exact_one() {
        for (bytes, text) in
            [(0, "0"), (1025, "1025"), (81559 << 20, "81559Mi"), (81920 << 20, "80Gi"), (1 << 63, "8Ei")]
        {
            assert_eq!(super::binary_quantity(bytes).0, text);
        }
    }
}
