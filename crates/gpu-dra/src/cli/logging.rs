//! Log flags, and the logger that they set up.

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Args, Debug)]
pub struct Logging {
    /// 5 adds the driver's debug lines, and 7 those of its libraries
    #[arg(short, long = "v", env = "LOG_VERBOSITY", default_value_t = 4, value_name = "LEVEL")]
    verbosity: u8,
    /// How log lines are written
    #[arg(long, env = "LOGGING_FORMAT", default_value = "text", value_name = "FORMAT")]
    logging_format: LogFormat,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) {
        let level = |debug_from| if self.verbosity >= debug_from { Level::DEBUG } else { Level::INFO };
        let mut filter = Targets::new()
            .with_targets(["gpu_dra", "kubelet_plugin", "mps"].map(|target| (target, level(5))));
        // Libraries log only from verbosity 7, since they would repeat each failure that the driver reports with
        // context.
        if self.verbosity >= 7 {
            filter = filter.with_default(Level::DEBUG);
        }
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let lines = match self.logging_format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}
