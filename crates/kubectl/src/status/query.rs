//! Which part of the cluster to show.

#[derive(clap::Args, Default)]
pub struct Query {
    /// Add these tables to the summary
    #[arg(long, value_delimiter = ',', value_name = "LIST", ignore_case = true)]
    pub by: Vec<Detail>,
    /// Show only this node, with its GPUs and claims, and why pending claims don't fit on it
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Show only this namespace's claims. What others hold still counts as held
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Detail {
    /// Each node's counts
    Node,
    /// Each GPU, with its MIG slots and what still fits
    Gpu,
    /// What each namespace holds and waits for
    Namespace,
    /// Who holds what, with age, memory and idle time, and every pending claim
    Claim,
    /// Each ComputeDomain and IMEX pool
    Domain,
}

impl Query {
    /// One node's or one namespace's details are few, so they need no flag.
    pub fn shows(&self, detail: Detail) -> bool {
        self.by.contains(&detail)
            || self.node.is_some() && [Detail::Gpu, Detail::Claim, Detail::Domain].contains(&detail)
            || self.namespace.is_some() && [Detail::Claim, Detail::Domain].contains(&detail)
    }
}
