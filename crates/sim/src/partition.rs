//! What someone other than the driver under test does to a GPU's partitions.

use crate::model::mig::Mig;
use crate::{Error, Node, Profile};

impl Node {
    /// Puts a GPU into MIG mode with exactly these partitions, separated by spaces.
    ///
    /// `1g.5gb` goes to the first free placement, and `1g.5gb@6` to that one. `3g.20gb:1+2` has compute
    /// instances of those sizes, and `3g.20gb:` has none.
    pub fn partition(&self, gpu: usize, partitions: &str) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        let card = self.state()?.gpus[gpu].profile;
        if card.shapes.is_empty() {
            return Err(Error::Refused(format!("an {} can't be partitioned", card.product)));
        }
        let mut mig = Mig { enabled: true, pending: true, ..Mig::default() };
        partitions
            .split_whitespace()
            .try_for_each(|text| add(&mut mig, card, text))
            .map_err(Error::Refused)?;
        self.update(|state| state.gpus[gpu].mig = mig)
    }

    /// Takes a GPU out of MIG mode.
    pub fn leave_mig_mode(&self, gpu: usize) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.update(|state| state.gpus[gpu].mig = Mig::default())
    }

    /// Runs a process on a GPU, or on one of its GPU instances, until a repair.
    pub fn occupy(&self, gpu: usize, instance: Option<u32>) -> Result<(), Error> {
        self.check_instance(gpu, instance)?;
        self.update(|state| match instance {
            Some(id) => {
                state.gpus[gpu].mig.instances.get_mut(&id).into_iter().for_each(|found| found.busy = true)
            }
            None => state.gpus[gpu].busy = true,
        })
    }

    /// A GPU's partitions in the order of their placements, each as `1g.5gb@6`.
    pub fn partitions(&self, gpu: usize) -> Result<Vec<String>, Error> {
        self.check_gpu(gpu)?;
        let mut instances = Vec::from_iter(self.state()?.gpus.swap_remove(gpu).mig.instances.into_values());
        instances.sort_by_key(|instance| instance.start);
        Ok(instances
            .iter()
            .filter_map(|instance| Some(format!("{}@{}", instance.shape?.name, instance.start)))
            .collect())
    }
}

fn add(mig: &mut Mig, card: &Profile, text: &str) -> Result<(), String> {
    let (placed, computes) =
        text.split_once(':').map_or((text, None), |(placed, computes)| (placed, Some(computes)));
    let (name, start) = placed.split_once('@').map_or((placed, None), |(name, start)| (name, Some(start)));
    let names = || card.shapes.iter().map(|shape| shape.name).collect::<Vec<_>>().join(", ");
    let shape = card.shape(name).ok_or_else(|| format!("no MIG profile {name:?}; there are {}", names()))?;

    let no_room = || format!("{text} does not fit");
    let mut starts = shape.starts.iter().filter(|at| start.is_none_or(|start| start == at.to_string()));
    let id = starts.find_map(|at| mig.create(card, shape, *at).ok()).ok_or_else(no_room)?;
    for slices in computes.unwrap_or(&shape.slices().to_string()).split_terminator('+') {
        let slices = slices.parse().ok().filter(|slices| [1, 2, 3, 4, 7].contains(slices));
        slices.and_then(|slices| mig.create_compute(id, slices).ok()).ok_or_else(no_room)?;
    }
    Ok(())
}
