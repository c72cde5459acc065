use crate::engine::Setting::Privileged;
use crate::engine::{STACKS, around_a_reload};
use crate::node::Node;

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_privileged_container_opens_only_its_claims_gpu_also_after_a_daemon_reload() {
    let node = Node::start(&["--enforcement=enforce"], "enforcement is active");
    let open_both = "echo $(cat /dev/nvidia0 /dev/nvidia1 2>&1 | cut -d: -f3)";
    for stack in STACKS {
        let verdicts = around_a_reload(&node, stack, &[Privileged], open_both);
        assert_eq!(verdicts, ["Operation not permitted No such device or address"; 2], "{stack:?}");
    }
}
