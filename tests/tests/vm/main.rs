//! The plugin's specs under Podman and containerd 2, with crun and runc, on systemd and pure cgroup v2.
//! These run inside `hack/vm`, one at a time.

#![allow(clippy::unwrap_used)]

mod containers;
mod enforcement;
mod engine;
mod node;
mod passthrough;
