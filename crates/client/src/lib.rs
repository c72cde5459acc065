//! The connection to a Kubernetes API server. It works on Linux, macOS and Windows.

mod connect;
mod self_signed;

pub use connect::{ConnectError, connect, connect_in_context, watch};

/// The root cause of a client error, in one line. kube's own messages either stop at
/// `ServiceError: client error (Connect)` or print a whole `Status`.
pub fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return format!("{} ({})", status.message, status.code);
    }
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
