//! How a simulated library finds its node.
//!
//! A real one asks the kernel, wherever its file was copied to. So a simulated one carries, in a
//! blank that `gpu-sim` fills in, its version, its node's path, and the node as it was at that time.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use super::mig::{Instance, Mig, capability_minor};
use super::state::{DIRECTORY, State};

const MARK: &[u8] = b"<gpu-sim identity>";
const BYTES: usize = 96 << 10;

/// The blank. In a library's file it is filled in.
static BLANK: [u8; BYTES] = {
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
    pub state: Arc<State>,
}

impl View {
    /// Reads this library's blank. `None` if no driver is loaded, as far as this process can tell.
    pub fn now() -> Option<Self> {
        static FILLED: LazyLock<Option<(&str, State)>> = LazyLock::new(|| {
            // The compiler must not assume that the blank is still blank.
            let mut parts = std::str::from_utf8(std::hint::black_box(&BLANK)).ok()?.split('\0');
            Some((parts.next()?, State::parse(parts.next()?)?))
        });
        let (created_at, then) = FILLED.as_ref()?;
        let version = then.installed.clone();
        // The chart's host has the node at the second place, and its plugin at one of the last two.
        for root in [*created_at, "/var/lib/gpu-sim", "/driver-root", &format!("/host-root{created_at}")]
            .map(PathBuf::from)
        {
            if let Some(state) = current_state(&root).filter(|state| state.id == then.id) {
                return state.loaded.is_some().then_some(Self { version, root: Some(root), state });
            }
        }
        let mut state =
            State { loaded: Some(version.clone()), faults: Vec::new(), events: Vec::new(), ..then.clone() };
        state.gpus.iter_mut().for_each(|gpu| gpu.mig = partitions_in_container(gpu.minor));
        Path::new("/dev/nvidiactl").exists().then_some(Self { version, root: None, state: state.into() })
    }

    /// Whether the library is the one for the loaded module.
    pub fn matches_module(&self) -> bool {
        self.state.loaded.as_ref() == Some(&self.version)
    }

    /// The indexes of the GPUs that this process may use: in a container, those that it has nodes of.
    pub fn visible_gpus(&self) -> Vec<usize> {
        let has_node = |minor: u32| self.root.is_some() || Path::new(&format!("/dev/nvidia{minor}")).exists();
        let gpus = self.state.gpus.iter().enumerate();
        gpus.filter(|(_, gpu)| gpu.is_listed() && has_node(gpu.minor)).map(|(index, _)| index).collect()
    }
}

/// Every call comes here, and benchmarks count that time as the plugin's. So a state is parsed only once: each change
/// replaces its file, which leaves the one that is open here without a name.
fn current_state(root: &Path) -> Option<Arc<State>> {
    static LAST: Mutex<Option<(PathBuf, File, Arc<State>)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    let has_a_name = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
    if !last.as_ref().is_some_and(|(at, file, _)| at == root && has_a_name(file)) {
        let file = File::open(root.join(DIRECTORY).join("state")).ok()?;
        let state = State::parse(&std::io::read_to_string(&file).ok()?)?;
        *last = Some((root.into(), file, state.into()));
    }
    last.as_ref().map(|(.., state)| state.clone())
}

/// The compute instances of which this container has both capability nodes.
fn partitions_in_container(gpu_minor: u32) -> Mig {
    let has = |id, compute| {
        Path::new(&format!("/dev/nvidia-caps/nvidia-cap{}", capability_minor(gpu_minor, id, compute)))
            .exists()
    };
    let instance = |id| {
        let computes = (0..8).filter(|compute| has(id, Some(*compute))).map(|compute| (compute, 0)).collect();
        (id, Instance { shape: None, start: 0, computes, busy: false })
    };
    let instances: std::collections::BTreeMap<_, _> =
        (0..15).filter(|id| has(*id, None)).map(instance).collect();
    Mig { enabled: !instances.is_empty(), pending: !instances.is_empty(), instances }
}
