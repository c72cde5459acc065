//! What a random run has done, and whether that is enough to show anything.

#[derive(Debug, Default)]
pub struct Tally {
    pub prepared: u64,
    pub refused: u64,
    pub unprepared: u64,
    pub kills: u64,
    pub calls_cut_short: u64,
    pub reboots: u64,
    pub nvml_faults: u64,
    pub damaged_records: u64,
    pub abandoned: u64,
    pub rollouts: u64,
    pub unaided_recoveries: u64,
    pub prepared_with_mps: u64,
    pub passed_through: u64,
    pub driver_reloads: u64,
    pub device_plugins: u64,
    pub resets: u64,
}

impl Tally {
    pub fn is_varied(&self) -> bool {
        self.kills.min(self.prepared) >= 15
            && self
                .prepared_with_mps
                .min(self.passed_through)
                .min(self.driver_reloads)
                .min(self.device_plugins)
                .min(self.resets)
                > 0
    }
}
