use crate::sharing::settings;

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_interval_is_set_and_the_operators_comes_back() {
    let cluster = super::cluster();
    (0..4).for_each(|gpu| drop(cluster.simulate("settings", &format!("--gpu {gpu} --time-slice short"))));
    let before = settings(&cluster, 4);

    cluster.run("kubectl apply -f deploy/sharing/time-slicing.yaml");
    assert_eq!(cluster.uuids_in("time-slicing-a"), cluster.uuids_in("time-slicing-b"));
    let own: usize = cluster.exec("time-slicing-a", "ls /dev/nvidia[0-9] | tr -dc 0-9").parse().unwrap();
    let mut expected = before.clone();
    expected[own] = "compute mode Default, time slice Long".into();
    assert_eq!(settings(&cluster, 4), expected);

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
    assert_eq!(settings(&cluster, 4), before);
}
