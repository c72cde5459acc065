//! The `KEY=value` file that both IMEX programs read.

use std::collections::BTreeMap;
use std::io;

pub struct Config(BTreeMap<String, String>);

impl Config {
    /// Reads the file after `-c`, or else the usual one.
    pub fn read(arguments: &[String]) -> io::Result<Self> {
        let path = arguments.iter().skip_while(|word| *word != "-c").nth(1);
        let text = std::fs::read_to_string(path.map_or("/etc/nvidia-imex/config.cfg", String::as_str))?;
        let pairs =
            text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
        Ok(Self(pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn port(&self, key: &str, usual: u16) -> u16 {
        self.get(key).and_then(|port| port.parse().ok()).unwrap_or(usual)
    }
}
