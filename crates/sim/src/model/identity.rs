//! How a simulated library finds its node.
//!
//! A real one asks the kernel, wherever its file was copied to. So a simulated one carries, in a
//! blank that `gpu-sim` fills in, its version, its node's path, and the node as it was at that time.

use std::path::{Path, PathBuf};

use super::state::State;

const MARK: &[u8] = b"<gpu-sim identity>";
const BYTES: usize = 16 << 10;

/// The blank, for a library to keep in a static.
pub const BLANK: [u8; BYTES] = {
    let mut blank = [b'~'; BYTES];
    blank.split_at_mut(MARK.len()).0.copy_from_slice(MARK);
    blank
};

/// A library with its blank filled in. `None` if that is too small.
pub fn fill_in(library: &[u8], root: &Path, state: &State) -> Option<Vec<u8>> {
    let start = library.windows(MARK.len() + 64).position(|window| BLANK.starts_with(window))?;
    let text = format!("{}\0{state}\0", root.to_str()?);
    let mut filled = library.to_vec();
    filled[start..start + BYTES].get_mut(..text.len())?.copy_from_slice(text.as_bytes());
    Some(filled)
}

/// The node, as one process sees it now.
pub struct View {
    /// The library's own version.
    pub version: String,
    /// The node's root. A workload's container has none, and no fault reaches it.
    pub root: Option<PathBuf>,
    /// The node.
    pub state: State,
}

impl View {
    /// Reads a filled-in blank. `None` if no driver is loaded, as far as this process can tell.
    pub fn of(identity: &'static [u8]) -> Option<Self> {
        // The compiler must not assume that the blank is still blank.
        let mut parts = std::str::from_utf8(std::hint::black_box(identity)).ok()?.split('\0');
        let (created_at, then) = (parts.next()?, State::parse(parts.next()?)?);
        let version = then.installed.clone();
        // A plugin's container has the node at one of the last two.
        for root in [created_at, "/driver-root", &format!("/host-root{created_at}")].map(PathBuf::from) {
            if let Some(state) = State::load(&root).ok().filter(|state| state.id == then.id) {
                return state.loaded.is_some().then_some(Self { version, root: Some(root), state });
            }
        }
        let state = State { loaded: Some(version.clone()), faults: Vec::new(), xids: Vec::new(), ..then };
        Path::new("/dev/nvidiactl").exists().then_some(Self { version, root: None, state })
    }

    /// Whether the library is the one for the loaded module.
    pub fn matches_module(&self) -> bool {
        self.state.loaded.as_ref() == Some(&self.version)
    }

    /// The indexes of the GPUs that this process may use: in a container, those that it has nodes of.
    pub fn visible_gpus(&self) -> Vec<usize> {
        let has_node = |minor: u32| self.root.is_some() || Path::new(&format!("/dev/nvidia{minor}")).exists();
        (0..self.state.gpus.len()).filter(|index| has_node(self.state.gpus[*index].minor)).collect()
    }
}
