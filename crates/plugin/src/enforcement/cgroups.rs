//! Finds the kubelet's cgroups, with either the cgroupfs or the systemd cgroup driver.

use std::collections::BTreeMap;
use std::path::Path;

use device_cgroup::{Cgroup, CgroupId, Hierarchy};

use super::error::Error;

/// This process's position in the kubelet's cgroup tree.
pub struct OwnCgroups {
    /// The `kubepods` cgroup, which contains every pod and no process of the host.
    pub root: Cgroup,
    pub own_pod: Cgroup,
    pub own_uid: String,
}

impl OwnCgroups {
    /// Searches upwards from this process's own cgroup, so the rules can't land on another kubelet's cgroup.
    pub fn find(host_root: &Path) -> Result<Self, Error> {
        let hierarchy = Hierarchy::find(host_root).map_err(device_cgroup::Error::from)?;
        let own = hierarchy.cgroup_of(std::process::id())?.ok_or(Error::NotInAPod)?;
        let mut above = own.ancestors();
        let (own_uid, own_pod) =
            above.find_map(|cgroup| Some((pod_uid(cgroup.path())?, cgroup))).ok_or(Error::NotInAPod)?;
        let root = above.find(|cgroup| is_kubepods(cgroup.path())).ok_or(Error::NotInAPod)?;
        Ok(Self { root, own_pod, own_uid })
    }

    /// Lists the pods' cgroups, by pod UID.
    pub fn pods(&self) -> Result<BTreeMap<String, PodCgroup>, Error> {
        let mut pods = BTreeMap::<_, PodCgroup>::new();
        // Cgroup IDs increase with creation, so a pod comes before its containers.
        for (id, cgroup) in self.root.descendants()? {
            let mut uids = cgroup
                .path()
                .strip_prefix(self.root.path())
                .into_iter()
                .flat_map(Path::ancestors)
                .map(pod_uid);
            match (uids.next().flatten(), uids.next().flatten(), uids.flatten().next()) {
                (Some(uid), None, None) => {
                    drop(pods.insert(uid, PodCgroup { id, cgroup, children: Vec::new() }))
                }
                (None, Some(uid), None) => {
                    drop(pods.entry(uid).and_modify(|pod| pod.children.push((id, cgroup))))
                }
                // This cgroup is above the pods, or a container created it for itself.
                _ => {}
            }
        }
        Ok(pods)
    }
}

pub struct PodCgroup {
    pub id: CgroupId,
    pub cgroup: Cgroup,
    children: Vec<(CgroupId, Cgroup)>,
}

impl PodCgroup {
    pub fn container(&self, id: &str) -> Option<&(CgroupId, Cgroup)> {
        self.children.iter().find(|(_, child)| is_container(child.path(), id))
    }
}

/// Classifies a cgroup as a pod's, a container's or neither, for the log.
pub fn level_of(cgroup: &Path) -> &'static str {
    match cgroup.ancestors().position(|above| pod_uid(above).is_some()) {
        Some(0) => "pod",
        Some(1) => "container",
        _ => "other",
    }
}

fn name(cgroup: &Path) -> &str {
    cgroup.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// systemd puts the kubelet's `--cgroup-root` in front, as in `kubelet-kubepods.slice`.
fn is_kubepods(cgroup: &Path) -> bool {
    name(cgroup) == "kubepods" || name(cgroup).ends_with("kubepods.slice")
}

fn pod_uid(cgroup: &Path) -> Option<String> {
    node::host::pod_of_cgroup(name(cgroup))
}

/// A container's cgroup is named `<ID>` or `<runtime>-<ID>`, with or without `.scope`. The cgroup of CRI-O's `conmon`
/// also has the ID in its name, and must not match.
fn is_container(cgroup: &Path, id: &str) -> bool {
    let name = name(cgroup).trim_end_matches(".scope");
    name.rsplit('-').next() == Some(id) && !name.contains("conmon")
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0b0e5a1c-7f3d-4c55-9d1e-2f6a8b9c0d1e";

    #[test]
    fn each_level_is_known_under_either_naming() {
        let slice = format!("pod{}.slice", UID.replace('-', "_"));
        for path in [
            format!("/kubepods/pod{UID}/c0ffee"),
            format!("/kubepods/burstable/pod{UID}/crio-c0ffee"),
            format!("/kubepods.slice/kubepods-{slice}/crio-c0ffee.scope"),
            format!(
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/\
                 kubelet-kubepods-besteffort-{slice}/cri-containerd-c0ffee.scope"
            ),
        ] {
            let way: Vec<_> = Path::new(&path).ancestors().collect();
            assert!(is_container(way[0], "c0ffee") && !is_container(way[0], "ffee"), "{path}");
            assert_eq!(way.iter().filter_map(|cgroup| pod_uid(cgroup)).collect::<Vec<_>>(), [UID]);
            assert_eq!(way.iter().filter(|cgroup| is_kubepods(cgroup)).count(), 1, "{path}");
            assert_eq!([level_of(way[0]), level_of(way[1])], ["container", "pod"]);
        }
        assert!(!is_container("crio-conmon-c0ffee.scope".as_ref(), "c0ffee"));
    }
}
