//! What `hack/demo` shows on a machine that can't host a cluster.

use gpu_sim::Hardware;
use testkit::{Host, wait_for};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let host = Host::bare(std::env::args_os().nth(1).ok_or("usage: demo-without-cluster PATH-OF-GPU-DRA")?);
    println!(
        "==> Starting the plugin on 8 simulated H100s, with stand-ins for the API server and the kubelet"
    );
    host.install(&Hardware::new("h100", 8)?);
    let (plugin, kubelet) = host.start(&[]);

    println!("==> The devices that it publishes");
    for device in wait_for("a ResourceSlice", || host.devices(), Option::is_some).unwrap_or_default() {
        let text = |attribute: &str| {
            device["attributes"][attribute]["string"].as_str().unwrap_or_default().to_owned()
        };
        println!(
            "{}  {}  {}",
            device["name"].as_str().unwrap_or_default(),
            text("productName"),
            text("uuid")
        );
    }

    println!("==> Preparing a claim for gpu-3. A runtime would give the container this:");
    let claim = host.claim("demo", &["gpu-3"]);
    let edits = host.edits(&kubelet.prepare(&claim)?).ok_or("a CDI ID does not resolve")?;
    for (list, label, field) in [
        ("deviceNodes", "device", "/path"),
        ("mounts", "mount", "/containerPath"),
        ("hooks", "hook", "/path"),
        ("env", "variable", ""),
    ] {
        for value in
            edits[list].as_array().into_iter().flatten().filter_map(|edit| edit.pointer(field)?.as_str())
        {
            println!("{label:9} {value}");
        }
    }

    println!("==> Unpreparing it");
    kubelet.unprepare(&claim)?;
    println!("{} files are left of the claim", host.claim_files().len());
    plugin.terminate();
    Ok(())
}
