"""The measurements behind hack/bench. They run on the node of a cluster that is theirs alone."""
