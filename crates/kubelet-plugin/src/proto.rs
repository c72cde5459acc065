//! The gRPC types that `build.rs` generates from `proto/`.

pub(crate) mod cri {
    tonic::include_proto!("runtime.v1");
}
pub(crate) mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}
pub(crate) mod registration {
    tonic::include_proto!("pluginregistration");
}
/// The health service, in its alpha version.
pub(crate) mod v1alpha1 {
    tonic::include_proto!("v1alpha1");
}
/// The health service, in its stable version. It reuses the alpha version's messages.
pub(crate) mod v1 {
    tonic::include_proto!("v1");
}
