//! Saying a thing once for as long as it holds.

use std::collections::HashSet;

#[derive(Default)]
pub struct LogOnce(Vec<String>);

impl LogOnce {
    /// Those of the present messages that were not among the last.
    pub fn new_among(&mut self, present: Vec<String>) -> impl Iterator<Item = &String> {
        let last = HashSet::<String>::from_iter(std::mem::replace(&mut self.0, present));
        self.0.iter().filter(move |message| !last.contains(*message))
    }
}
