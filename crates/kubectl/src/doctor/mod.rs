//! `kubectl gpu-dra doctor`: checks the cluster, and runs `gpu-dra doctor` in the plugin's pod on each GPU node.

mod cluster;
mod grouping;
mod nodes;

use output::finding::{Report, unchecked};
use output::{Fatal, Output, print, text};

use crate::access::{Access, ask, gather};

pub fn run(access: &Access, output: Output) -> Result<(), Fatal> {
    let report = access.run(async |client| {
        let version = ask("read the cluster's version", client.apiserver_version()).await?;
        let mut findings = vec![cluster::version(&version).of("cluster")];
        let (nodes, classes) =
            (gather(&client, "", |node| Some(nodes::Node::of(&node))).await, gather(&client, "", Some).await);
        let is_slowed = cluster::is_slowed_by_counters(&version);
        let plugins = nodes::plugins(&client, is_slowed).await;
        if is_slowed && let Ok(plugins) = &plugins {
            findings.extend(
                cluster::scheduler(plugins.nodes_with_counters.len()).map(|finding| finding.of("scheduler")),
            );
        }
        let serves_gpus = plugins.as_ref().map_or(true, |plugins| plugins.serves_gpus);
        match (&classes, &nodes) {
            _ if !serves_gpus => {}
            (Ok(classes), nodes) => {
                findings.extend(cluster::classes(classes).into_iter().map(|finding| finding.of("classes")));
                let finding = cluster::extended_resources(&client, classes, nodes.as_deref()).await;
                findings.push(finding.unwrap_or_else(unchecked).of("extended-resources"));
            }
            (Err(refusal), _) => findings.push(unchecked(refusal).of("classes")),
        }
        match nodes.and_then(|nodes| Ok((nodes, plugins?))) {
            Ok((nodes, plugins)) => {
                findings.extend(grouping::group(nodes::examine(&client, &nodes, &plugins).await))
            }
            Err(refusal) => findings.push(unchecked(refusal).of("nodes")),
        }
        Ok(Report::of(findings))
    })?;
    match output {
        Output::Json => print(&text::json(&report)?)?,
        Output::Text => print(&report.to_text())?,
    }
    report.outcome()
}
