//! Endurance tests. CI runs them briefly, and environment variables make them longer.

mod churn;
mod device_plugin;
mod dice;
mod model;
mod random_faults;
mod tally;

fn setting(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |text| text.parse().unwrap())
}
