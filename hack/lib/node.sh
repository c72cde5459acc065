# shellcheck shell=bash
# The local cluster's configuration, and each node's first process. Part of hack/cluster.

API_IP=10.96.0.1

# choose_node NAME: the node that the other functions work on. The first one also runs the control plane.
choose_node() {
  [[ $1 =~ ^node-[1-9]$ ]] || die "a node's name is node-1 to node-9, not $1"
  NODE=$1 NODE_NUMBER=${1#node-} NODE_STATE=$STATE
  NODE_IP=10.0.0.$NODE_NUMBER
  ((NODE_NUMBER == 1)) || NODE_STATE=$STATE/$NODE
}

write_credentials() {
  local node new=(openssl req -x509 -newkey rsa:2048 -nodes -days 30) names=subjectAltName=IP:$API_IP,DNS:kubernetes.default.svc
  if [[ ${SELF_SIGNED-} ]]; then
    "${new[@]}" -subj /CN=kubernetes -keyout "$STATE/server.key" -out "$STATE/server.crt" -addext "$names"
    cp "$STATE/server.crt" "$STATE/ca.crt"
  else
    "${new[@]}" -subj /CN=authority -keyout "$STATE/ca.key" -out "$STATE/ca.crt"
    "${new[@]}" -subj /CN=kubernetes -keyout "$STATE/server.key" -out "$STATE/server.crt" -addext "$names" \
      -addext basicConstraints=CA:FALSE -CA "$STATE/ca.crt" -CAkey "$STATE/ca.key"
  fi 2>>"$STATE/log/openssl.log"
  openssl rsa -in "$STATE/server.key" -pubout -out "$STATE/server.pub" 2>/dev/null
  write_kubeconfig admin admin system:masters
  for node in node-{1..9}; do write_kubeconfig "$node" "system:node:$node" system:nodes; done
  cat >"$STATE/audit.yaml" <<YAML
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:gpu-dra"]}]
YAML
}

write_kubeconfig() {
  local name=$1 user=$2 group=$3 token
  token=$(openssl rand -hex 16)
  echo "$token,$user,$name,$group" >>"$STATE/tokens.csv"
  install -m 600 /dev/stdin "$STATE/$name.conf" <<YAML
apiVersion: v1
kind: Config
current-context: local
clusters: [{name: local, cluster: {server: "https://$API_IP", certificate-authority: $STATE/ca.crt}}]
users: [{name: local, user: {token: $token}}]
contexts: [{name: local, context: {cluster: local, user: local}}]
YAML
}

# write_node_configuration OCI-RUNTIME
write_node_configuration() {
  cat >"$NODE_STATE/cni/10-pods.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.244.$NODE_NUMBER.0/24", "dataDir": "$NODE_STATE/ipam"}}]}
JSON
  cat >"$NODE_STATE/containerd.toml" <<TOML
version = 2
root = "$NODE_STATE/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
enable_cdi = true
restrict_oom_score_adj = true # lowering the score needs CAP_SYS_RESOURCE
disable_hugetlb_controller = true
cni = { bin_dir = "$TOOLS/debian/usr/lib/cni", conf_dir = "$NODE_STATE/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "$1" }
TOML
  cat >"$NODE_STATE/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
address: $NODE_IP
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
resolvConf: ""
syncFrequency: 5s # a failed prepare is retried at the next sync
volumePluginDir: $NODE_STATE/volume-plugins
YAML
}

isolate_node() {
  local directory type options setting hierarchies
  hostname "$NODE"
  for directory in /run /var/log /var/lib/cni; do mkdir -p $directory && mount -t tmpfs tmpfs $directory; done
  for directory in kubelet gpu-dra gpu-sim; do
    mkdir -p "$NODE_STATE/$directory" /var/lib/$directory && mount --bind "$NODE_STATE/$directory" /var/lib/$directory
  done
  hierarchies=$(awk '$3 ~ /^cgroup/ {print $3, $2, $4}' /proc/mounts)
  while read -r type directory options; do
    umount "$directory"
    # crun refuses hybrid cgroups whose v2 half has a controller, so it gets v1 alone.
    [[ $directory == */unified ]] && grep -q 'BinaryName.*crun"' "$NODE_STATE/containerd.toml" && continue
    mount -t "$type" -o "$options" "$type" "$directory"
  done <<<"$hierarchies"
  mount --make-rshared /

  ip link set lo up
  ip link add node0 type bridge
  ip addr add "$NODE_IP/24" dev node0
  ip link set node0 up
  if ((NODE_NUMBER == 1)); then
    ip addr add $API_IP/32 dev node0 # the `kubernetes` Service, without kube-proxy
  else
    ip route add default via 10.0.0.1
  fi

  # The kubelet insists on these values, which are machine-wide: show it private copies.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    install -D /dev/stdin "/run/sysctl/${setting%=*}" <<<"${setting#*=}"
    mount --bind "/run/sysctl/${setting%=*}" "/proc/sys/${setting%=*}"
  done
}

# Runs a component, and again whenever it exits, so that a test can restart one.
keep_running() {
  while :; do
    "$@" >>"$NODE_STATE/log/$1.log" 2>&1 &
    echo $! >"$NODE_STATE/pids/$1"
    wait $! || sleep 0.5
  done &
}

run_node() {
  isolate_node
  local gates=--feature-gates=$FEATURE_GATES
  keep_running containerd --config "$NODE_STATE/containerd.toml"
  ((NODE_NUMBER > 1)) || run_control_plane
  await "the API server" kubectl get --raw /readyz
  keep_running kubelet "$gates" --config "$NODE_STATE/kubelet.yaml" --kubeconfig "$STATE/$NODE.conf" --node-ip "$NODE_IP"
  wait
}

run_control_plane() {
  local gates=--feature-gates=$FEATURE_GATES
  local client=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --kube-api-qps 1000 --kube-api-burst 1000)
  keep_running etcd --data-dir "$STATE/etcd" --unsafe-no-fsync
  keep_running kube-apiserver "$gates" --etcd-servers http://127.0.0.1:2379 --secure-port 443 \
    --advertise-address "$NODE_IP" --service-cluster-ip-range 10.96.0.0/16 \
    --tls-cert-file "$STATE/server.crt" --tls-private-key-file "$STATE/server.key" --token-auth-file "$STATE/tokens.csv" \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --disable-admission-plugins TaintNodesByCondition --allow-privileged --kubelet-preferred-address-types InternalIP \
    --service-account-key-file "$STATE/server.pub" --service-account-signing-key-file "$STATE/server.key" \
    --service-account-issuer https://kubernetes.default.svc --shutdown-watch-termination-grace-period 2s \
    --audit-policy-file "$STATE/audit.yaml" --audit-log-path "$STATE/audit.log" \
    --runtime-config resource.k8s.io/v1alpha3=true # with DRADeviceTaints, the scheduler waits for it
  await "the API server" kubectl get --raw /readyz
  keep_running kube-scheduler "$gates" "${client[@]}"
  keep_running kube-controller-manager "$gates" "${client[@]}" --node-monitor-grace-period "${NODE_GRACE_PERIOD:-24h}" \
    --root-ca-file "$STATE/ca.crt" --service-account-private-key-file "$STATE/server.key"
}
