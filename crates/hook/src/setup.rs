//! The steps that make an unchanged image load the driver, in their order.

use std::io;

use driver_volume::MOUNT_POINT;

use crate::arguments::Setup;
use crate::compat::Choice;
use crate::error::Error;
use crate::image::Image;
use crate::oci::State;
use crate::report::Reporter;
use crate::rootfs::Rootfs;
use crate::search_path::SearchPath;
use crate::volume::Volume;
use crate::warnings::Warnings;
use crate::{bind, glibc, links, loader, namespaces, params, profile, redirect};

pub(crate) fn run(setup: &Setup, reporter: &mut Reporter, warnings: &mut Warnings) -> Result<(), Error> {
    let state = State::read(io::stdin().lock())?;
    let (root, config) = state.container(warnings)?;
    reporter.add_termination_log(&config.mounts);
    let mut volume = Volume::read(setup)?;
    let rootfs = match setup.is_staged {
        true => namespaces::enter(state.pid()?, &root, &config)?,
        false => Rootfs::open(&root, &config)?,
    };
    let search = SearchPath::of(&rootfs, &config.process)?;

    let choice = Choice::make(&rootfs, &volume, &search, setup.allow_compat);
    let redirected = redirect::to_compat(&rootfs, &volume, &choice)
        .map_err(|cause| format!("cannot redirect the library volume to the image's libcuda: {cause}"));
    if setup.is_staged {
        let unusable =
            |cause| Error::Cuda(format!("cannot use the library volume at {}: {cause}", volume.path));
        volume.make_read_only(&rootfs).map_err(unusable)?;
        warnings.note(format_args!("show the library volume at {MOUNT_POINT}"), volume.publish(&rootfs));
    }

    let libraries = loader::libraries(&volume, &choice);
    let loaders = glibc::loaders(&rootfs, volume.manifest.machine, &search);
    let image = Image { rootfs: &rootfs, volume: &volume, libraries: &libraries, search: &search };
    match redirected.and(image.serve(&loaders, warnings)) {
        // Nothing in a musl or static image could load the driver anyway.
        Err(reason) if loaders.is_empty() => warnings.0.push(reason),
        served => served.map_err(Error::Cuda)?,
    }

    links::system_libraries(&rootfs, &volume, &libraries, warnings);
    links::programs(&rootfs, &volume, config.process.variable("PATH"), warnings);
    links::fixed_paths(&rootfs, &volume, warnings);
    warnings.note("update musl's search path", loader::update_musl_path(&rootfs, &volume));
    warnings.note("mask the driver's parameters", params::forbid_node_creation(&rootfs));
    warnings.note("limit EGL and Vulkan to the container's GPUs", profile::limit_to_own_gpus(&rootfs));
    for place in &setup.binds {
        let staged = rootfs.root.resolve(Setup::staged_file(place));
        let bound = staged.and_then(|staged| bind::bind(&rootfs, &staged, place.as_ref(), |_| false));
        warnings.note(format_args!("mount the host's {place}"), bound);
    }
    let configured = loader::configure_ldconfig(&rootfs, &volume, &choice, &warnings.0);
    warnings.note("configure ldconfig", configured);
    Ok(())
}
