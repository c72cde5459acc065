//! Filters messages so that a lasting condition is logged once, when it appears.

use std::collections::HashSet;

#[derive(Default)]
pub struct LogOnce(Vec<String>);

impl LogOnce {
    /// Returns the messages in `present` that the previous call did not have.
    pub fn new_messages(&mut self, present: Vec<String>) -> impl Iterator<Item = &String> {
        let last = HashSet::<String>::from_iter(std::mem::replace(&mut self.0, present));
        self.0.iter().filter(move |message| !last.contains(*message))
    }
}
