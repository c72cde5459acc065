//! The files through which `gpu-sim` and the simulated `nvidia-imex` reach each other, below the node's root.

/// The minor of the capability `fabric-imex-mgmt`.
pub const IMEX_CAPABILITY: u32 = 4323;
/// Locked by the one daemon that the kernel allows.
pub const SESSION: &str = "gpu-sim/imex-session";
/// One line for each start of a daemon, and one for each SIGUSR1 that it has acted on or dropped.
pub const HISTORY: &str = "gpu-sim/imex-history";
/// How many milliseconds a daemon takes to start.
pub const START_DELAY: &str = "gpu-sim/imex-start-delay";
/// The daemon that finds one of these files removes it, and then dies or stops answering.
pub const CRASH: &str = "gpu-sim/imex-crash";
/// See [`CRASH`].
pub const HANG: &str = "gpu-sim/imex-hang";
