//! Renders the node's devices as a text tree.

use super::view::{GpuView, Holder, NodeView, Part};
use output::text::{counted, printable};

struct Branch(String, Vec<Branch>);

pub fn draw(view: &NodeView) -> String {
    let title = match (&view.maintenance, &view.driver_version) {
        (Some(cause), _) => format!("in maintenance by {cause}, so no GPU was opened"),
        (None, version) => {
            let seen = view.gpus.iter().filter(|gpu| gpu.seen).count();
            format!("{}, driver {}", counted(seen, "GPU"), version.as_deref().unwrap_or("unknown"))
        }
    };
    let excluded = view.excluded.iter().map(|entry| leaf(format!("{entry}  excluded")));
    let channels =
        view.channel_holders.iter().map(|user| Branch(user.device.clone(), vec![holder(user, &user.device)]));
    let branches: Vec<_> = view.gpus.iter().map(gpu).chain(excluded).chain(channels).collect();
    let mut text = printable(&title) + "\n";
    write(&mut text, &branches, "");
    text
}

fn write(text: &mut String, branches: &[Branch], indent: &str) {
    for (at, Branch(line, below)) in branches.iter().enumerate() {
        let (fork, trunk) = if at + 1 == branches.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        *text += &format!("{indent}{fork}{}\n", printable(line));
        write(text, below, &format!("{indent}{trunk}"));
    }
}

fn leaf(line: String) -> Branch {
    Branch(line, Vec::new())
}

fn gpu(gpu: &GpuView) -> Branch {
    let Branch(line, details) = part(&gpu.whole, gpu.pci_address.as_deref(), gpu.seen);
    let links: Vec<_> = gpu.links.iter().map(|(kind, name)| format!("{kind} {name}")).collect();
    let links = (!links.is_empty()).then(|| leaf(format!("links: {}", links.join(", "))));
    let partitions = gpu.partitions.iter().map(|partition| part(partition, None, true));
    Branch(line, links.into_iter().chain(details).chain(partitions).collect())
}

fn part(part: &Part, address: Option<&str>, seen: bool) -> Branch {
    let memory = part.memory_bytes.map(|bytes| kubelet_plugin::binary_quantity(bytes).0);
    let state = match (part.faults.is_empty(), seen) {
        (false, _) => "unhealthy",
        (true, true) => "healthy",
        (true, false) => "not seen",
    };
    let name = Some(part.name.as_str()).filter(|name| !name.is_empty());
    let cells = [name, part.product.as_deref(), memory.as_deref(), address, Some(&part.uuid), Some(state)];
    let faults = part.faults.iter().map(|cause| leaf(format!("fault: {cause}")));
    let holders = part.holders.iter().map(|user| holder(user, &part.name));
    Branch(cells.into_iter().flatten().collect::<Vec<_>>().join("  "), faults.chain(holders).collect())
}

fn holder(holder: &Holder, under: &str) -> Branch {
    let claim = match holder.claim.as_str() {
        "" => format!("claim with UID {}", holder.uid),
        name => format!("claim {}/{name}", holder.namespace),
    };
    let details = [
        (!["", under].contains(&holder.device.as_str())).then(|| format!("as {}", holder.device)),
        (!holder.pods.is_empty()).then(|| format!("pods {}", holder.pods.join(" "))),
        holder.admin_access.then(|| "admin access".into()),
        holder.release_pending.then(|| "release pending".into()),
    ];
    leaf([claim].into_iter().chain(details.into_iter().flatten()).collect::<Vec<_>>().join(", "))
}
