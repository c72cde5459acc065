//! MIG: the mode, the profiles, and making and destroying instances.

use crate::abi::{
    ComputeInfo, ComputeProfile, Device, Error, InstanceInfo, InstanceProfile, List, Out, Placement, Result,
};
use crate::call::Call;
use crate::model::mig::{Instance, Mig, Refusal};
use crate::model::profile::{Profile, VGPU_GUEST};
use crate::model::shapes::Shape;
use crate::model::state::{Gpu, State};
use crate::{clients, latency};

/// The slices of each `NVML_COMPUTE_INSTANCE_PROFILE_*`, whose value is also its ID.
const COMPUTE_SLICES: [u32; 5] = [1, 2, 3, 4, 7];
/// `NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE_NVL`. Blackwell cards list it here, but it is not simulated further.
const SEVEN_SLICE_NVL: u32 = 8;

export! {
    fn nvmlDeviceGetMigMode(call, device: Device, current: Out<u32>, pending: Out<u32>) {
        let mig = mig_of(&call, device)?;
        current.set(mig.enabled.into()).and(pending.set(mig.pending.into()))
    }

    fn nvmlDeviceSetMigMode(call, device: Device, mode: u32, activation: Out<u32>) {
        let wanted = mode != 0;
        if !mig_of(&call, device)?.instances.is_empty() && !wanted {
            return Err(Error::InUse);
        }
        let is_alone = clients::is_alone_on(device.index());
        let obstacle = change(&call, device, |card, gpu| {
            let obstacle = match () {
                () if gpu.mig.enabled == wanted => None,
                () if card.mode_needs_reset() => Some(Error::ResetRequired),
                () => (gpu.busy || !is_alone).then_some(Error::InUse),
            };
            gpu.mig.pending = wanted;
            gpu.mig.enabled = if obstacle.is_none() { wanted } else { !wanted };
            Ok(obstacle)
        })?;
        activation.set(obstacle.map_or(0, |error| error as u32))
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(call, device: Device, index: u32, info: Out<InstanceProfile>) {
        let shape = shape(&call, device, |shape| shape.index == index)?;
        let [multiprocessors, copy_engines, decoders, jpeg_engines, ofa_engines] = shape.engines;
        info.set(InstanceProfile {
            id: shape.id,
            peer_to_peer: 0,
            slices: shape.slices(),
            max: shape.max,
            engines: [multiprocessors, copy_engines, decoders, 0, jpeg_engines, ofa_engines],
            memory_mib: shape.memory_mib,
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(call, device: Device, id: u32, list: List<Placement>, count: Out<u32>) {
        let shape = shape(&call, device, |shape| shape.id == id)?;
        list.set(count, shape.starts.iter().map(|start| Placement { start: *start, size: shape.size }))
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(call, device: Device, id: u32, at: Option<&Placement>, made: Out<Device>) {
        let shape = shape(&call, device, |shape| shape.id == id)?;
        let start = at.filter(|at| at.size == shape.size).ok_or(Error::InvalidArgument)?.start;
        made.set(device.instance(change(&call, device, |card, gpu| gpu.mig.create(card, shape, start))?))
    }

    fn nvmlDeviceGetGpuInstances(call, device: Device, id: u32, list: List<Device>, count: Out<u32>) {
        let mig = Some(mig_of(&call, device)?).filter(|mig| mig.enabled).ok_or(Error::NotSupported)?;
        let matching = mig.instances.iter().filter(|(_, instance)| instance.shape.is_some_and(|shape| shape.id == id));
        list.set(count, matching.map(|(id, _)| device.instance(*id)))
    }

    fn nvmlDeviceGetGpuInstanceById(call, device: Device, id: u32, found: Out<Device>) {
        mig_of(&call, device)?.instances.get(&id).ok_or(Error::NotFound)?;
        found.set(device.instance(id))
    }

    fn nvmlGpuInstanceGetInfo(call, handle: Device, info: Out<InstanceInfo>) {
        let (instance, shape) = instance(&call, handle)?;
        let placement = Placement { start: instance.start, size: shape.size };
        info.set(InstanceInfo { device: Device::of(handle.index()), id: handle.instance_id()?, profile: shape.id, placement })
    }

    fn nvmlGpuInstanceDestroy(call, handle: Device) {
        let id = handle.instance_id()?;
        change(&call, handle, |_, gpu| gpu.mig.destroy(id))
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(call, handle: Device, id: u32, _engines: u32, info: Out<ComputeProfile>) {
        let shape = instance(&call, handle)?.1;
        let is_nvl = id == SEVEN_SLICE_NVL && call.profile(handle)?.compute_capability.0 >= 10;
        let slices = compute_slices(id).ok().or(is_nvl.then_some(7)).filter(|slices| *slices <= shape.slices()).ok_or(Error::NotSupported)?;
        let [multiprocessors, copy_engines, decoders, jpeg_engines, ofa_engines] = shape.engines;
        let engines = [multiprocessors * slices / shape.slices(), copy_engines, decoders, 0, jpeg_engines, ofa_engines];
        info.set(ComputeProfile { id, slices, max: shape.slices() / slices, engines })
    }

    fn nvmlGpuInstanceCreateComputeInstance(call, handle: Device, profile: u32, made: Out<Device>) {
        let (id, slices) = (handle.instance_id()?, compute_slices(profile)?);
        made.set(handle.compute(change(&call, handle, |_, gpu| gpu.mig.create_compute(id, slices))?))
    }

    fn nvmlGpuInstanceGetComputeInstances(call, handle: Device, profile: u32, list: List<Device>, count: Out<u32>) {
        let wanted = if profile == SEVEN_SLICE_NVL { 0 } else { compute_slices(profile)? };
        let computes = instance(&call, handle)?.0.computes;
        list.set(count, computes.into_iter().filter(|(_, slices)| *slices == wanted).map(|(id, _)| handle.compute(id)))
    }

    fn nvmlGpuInstanceGetComputeInstanceById(call, handle: Device, id: u32, found: Out<Device>) {
        instance(&call, handle)?.0.computes.get(&id).ok_or(Error::NotFound)?;
        found.set(handle.compute(id))
    }

    fn nvmlComputeInstanceGetInfo_v2(call, handle: Device, info: Out<ComputeInfo>) {
        let (id, computes) = (handle.compute_id()?, instance(&call, handle)?.0.computes);
        let size = *computes.get(&id).ok_or(Error::InvalidArgument)?;
        let device = Device::of(handle.index());
        info.set(ComputeInfo {
            device,
            instance: device.instance(handle.instance_id()?),
            id,
            profile: (0..).zip(COMPUTE_SLICES).find(|(_, slices)| *slices == size).ok_or(Error::Unknown)?.0,
            placement: Placement { start: computes.range(..id).map(|(_, slices)| slices).sum(), size },
        })
    }

    fn nvmlComputeInstanceDestroy(call, handle: Device) {
        let (instance, compute) = (handle.instance_id()?, handle.compute_id()?);
        change(&call, handle, |_, gpu| gpu.mig.destroy_compute(instance, compute))
    }
}

pub fn mig_of(call: &Call, device: Device) -> Result<Mig> {
    let gpu = &call.node_of(device)?.state.gpus[device.index()];
    if gpu.profile.shapes.is_empty() { Err(Error::NotSupported) } else { Ok(gpu.mig.clone()) }
}

pub fn instance(call: &Call, handle: Device) -> Result<(Instance, &'static Shape)> {
    let instance =
        mig_of(call, handle)?.instances.remove(&handle.instance_id()?).ok_or(Error::InvalidArgument)?;
    let shape = instance.shape.ok_or(Error::NoPermission)?;
    Ok((instance, shape))
}

/// The older cards tell their profiles only in MIG mode.
fn shape(call: &Call, device: Device, is_it: impl Fn(&Shape) -> bool) -> Result<&'static Shape> {
    let (card, mig) = (call.profile(device)?, mig_of(call, device)?);
    card.shapes
        .iter()
        .find(|shape| is_it(shape) && (mig.enabled || !card.mode_needs_reset()))
        .ok_or(Error::NotSupported)
}

fn compute_slices(profile: u32) -> Result<u32> {
    COMPUTE_SLICES.get(profile as usize).copied().ok_or(Error::InvalidArgument)
}

fn change<T>(
    call: &Call,
    device: Device,
    edit: impl FnOnce(&Profile, &mut Gpu) -> std::result::Result<T, Refusal>,
) -> Result<T> {
    let (view, gpu) = (call.node_of(device)?, device.index());
    let is_guest = view.state.gpus[gpu].profile.virtualization_mode == VGPU_GUEST;
    let root = view.root.as_ref().filter(|_| !is_guest).ok_or(Error::NoPermission)?;
    latency::spend_on_change(&view, gpu);
    let outcome = State::update_mig(root, gpu, |own| edit(own.profile, own));
    outcome.or(Err(Error::NoPermission))?.map_err(|refusal| match refusal {
        Refusal::ModeIsOff => Error::NotSupported,
        Refusal::NoSuchThing => Error::InvalidArgument,
        Refusal::NoRoom => Error::InsufficientResources,
        Refusal::InUse => Error::InUse,
    })
}
