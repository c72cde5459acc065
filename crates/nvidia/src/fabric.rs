//! The multi-node NVLink fabric, and the IMEX channels over which a job's GPUs share memory on it.

use std::fmt;
use std::path::Path;

use crate::kernel::Kernel;
use crate::nvml::protocol::{FabricFacts, Request};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{Gpu, NvmlError, Unregistered};

const NOT_SUPPORTED: u8 = 0;
const COMPLETED: u8 = 3;
const DEFAULT_CHANNELS: u32 = 2048;

type Answer = Result<Option<FabricFacts>, NvmlError>;

/// The state of the multi-node NVLink fabric, combined over the node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fabric {
    /// The node is not part of a multi-node fabric. NVLink within the node does not count.
    #[default]
    Absent,
    /// The GPUs are still registering with the fabric manager.
    Starting,
    /// The fabric is unusable, for this reason.
    Broken(String),
    /// The clique, as `<cluster UUID>.<clique ID>`: the GPUs that can reach each other.
    Ready(String),
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("the node has no multi-node NVLink fabric"),
            Self::Starting => f.write_str("the NVLink fabric is still starting"),
            Self::Broken(reason) => {
                write!(f, "the NVLink fabric is broken: {reason}; check the fabric manager")
            }
            Self::Ready(clique) => write!(f, "the NVLink fabric is ready, in clique {clique}"),
        }
    }
}

impl Fabric {
    /// Queries the GPUs with these NVML indexes.
    pub fn discover(nvml: &Nvml, library: &Path, gpus: &[u32]) -> Self {
        match Session::start(nvml, library, Access::Reading) {
            Ok((mut session, _)) => Self::of(gpus, session.query_all(requests(gpus))),
            Err(error) => Self::Broken(error.to_string()),
        }
    }

    /// Queries the fabric, and sets each GPU's fabric fields. This is a separate request, so that a GPU which
    /// hangs on it stays in the inventory.
    pub(crate) fn ask(session: &mut Session, gpus: &mut [Gpu]) -> Self {
        let indexes = Vec::from_iter(gpus.iter().map(|gpu| gpu.index));
        let answers: Vec<Answer> = session.query_all(requests(&indexes));
        for (gpu, answer) in gpus.iter_mut().zip(&answers) {
            gpu.has_fabric = matches!(answer, Ok(Some(facts)) if facts.state != NOT_SUPPORTED);
            gpu.unregistered = unregistered(gpu, answer);
        }
        Self::of(&indexes, answers)
    }

    /// Whether new answers match this state and each GPU's. `gpus` and `answers` are both in index order.
    pub(crate) fn is_unchanged(&self, gpus: &[&Gpu], answers: Vec<Answer>) -> bool {
        gpus.iter().zip(&answers).all(|(gpu, answer)| gpu.unregistered == unregistered(gpu, answer))
            && Self::of(&Vec::from_iter(gpus.iter().map(|gpu| gpu.index)), answers) == *self
    }

    fn of(gpus: &[u32], answers: Vec<Answer>) -> Self {
        let of_gpu = |(index, answer): (&u32, Answer)| match answer {
            Err(error) => Self::Broken(format!("GPU {index}: {error}")),
            Ok(None | Some(FabricFacts { state: NOT_SUPPORTED, .. })) => Self::Absent,
            Ok(Some(facts)) if facts.state != COMPLETED => Self::Starting,
            Ok(Some(facts)) if facts.status != 0 => {
                Self::Broken(format!("GPU {index} failed to register, with NVML error {}", facts.status))
            }
            Ok(Some(facts)) if facts.cluster == [0; 16] => Self::Absent,
            Ok(Some(facts)) => Self::Ready(format!("{}.{}", uuid(facts.cluster), facts.clique)),
        };
        gpus.iter().zip(answers).map(of_gpu).fold(Self::Absent, Self::and)
    }

    /// The worse of two GPUs' states.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (broken @ Self::Broken(_), _) | (_, broken @ Self::Broken(_)) => broken,
            (Self::Starting, _) | (_, Self::Starting) => Self::Starting,
            (Self::Ready(a), Self::Ready(b)) if a != b => {
                Self::Broken(format!("its GPUs are in the cliques {a} and {b}"))
            }
            (Self::Absent, other) | (other, _) => other,
        }
    }
}

fn unregistered(gpu: &Gpu, answer: &Answer) -> Option<Unregistered> {
    match answer {
        // Only Hopper and later cards register.
        Err(_) if gpu.compute_capability.is_some_and(|(major, _)| major < 9) => None,
        Err(error) => Some(Unregistered::Unknown(error.clone())),
        Ok(None | Some(FabricFacts { state: NOT_SUPPORTED, .. })) => None,
        Ok(Some(facts)) if facts.state != COMPLETED => Some(Unregistered::Starting),
        Ok(Some(facts)) => (facts.status != 0).then_some(Unregistered::Failed(facts.status)),
    }
}

fn requests(gpus: &[u32]) -> Vec<Request> {
    gpus.iter().map(|index| Request::Fabric { index: *index }).collect()
}

fn uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// The driver's IMEX channels. A channel's number is its minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channels {
    /// The character major of the channel nodes.
    pub major: u32,
    /// The number of channels. They are numbered from 0.
    pub count: u32,
}

impl Channels {
    /// `None` if the driver has no IMEX channels.
    pub(crate) fn of(kernel: &Kernel) -> Option<Self> {
        let major = kernel.majors().named("nvidia-caps-imex-channels")?;
        Some(Self { major, count: kernel.parameter("ImexChannelCount").unwrap_or(DEFAULT_CHANNELS) })
    }
}

#[cfg(test)]
mod tests {
    use super::Fabric::{self, Absent, Broken, Ready, Starting};

    #[test]
    fn a_node_is_ready_only_if_all_its_fabric_gpus_agree() {
        let of = |gpus: &[Fabric]| gpus.iter().cloned().fold(Absent, Fabric::and);
        let (a, b) = (Ready("a.1".into()), Ready("a.2".into()));
        assert_eq!(
            [of(&[]), of(&[a.clone(), Absent, a.clone()]), of(&[a.clone(), Starting])],
            [Absent, a.clone(), Starting]
        );
        assert!(matches!((of(&[a, b]), of(&[Starting, Broken("x".into())])), (Broken(_), Broken(_))));
    }
}
