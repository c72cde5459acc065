//! The certificate of the metrics' TLS port.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use process::Fatal;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub enum Certificate {
    /// Generated at startup, and kept only in memory.
    SelfSigned(TlsAcceptor),
    /// A directory with `tls.crt` and `tls.key`. They are read for each connection, so a renewal needs no restart.
    Files(PathBuf),
}

impl Certificate {
    pub fn new(directory: Option<&Path>, node_name: &str) -> Result<Self, Fatal> {
        if let Some(directory) = directory {
            let certificate = Self::Files(directory.into());
            return certificate.acceptor().map(|_| certificate);
        }
        let made = rcgen::generate_simple_self_signed([node_name.into()])?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        Ok(Self::SelfSigned(acceptor(vec![made.cert.der().clone()], key)?))
    }

    pub(super) fn acceptor(&self) -> Result<TlsAcceptor, Fatal> {
        let directory = match self {
            Self::SelfSigned(acceptor) => return Ok(acceptor.clone()),
            Self::Files(directory) => directory,
        };
        let load = || {
            let chain =
                CertificateDer::pem_file_iter(directory.join("tls.crt"))?.collect::<Result<_, _>>()?;
            acceptor(chain, PrivateKeyDer::from_pem_file(directory.join("tls.key"))?)
        };
        load().map_err(|cause| {
            format!("cannot use tls.crt and tls.key in {}: {cause}", directory.display()).into()
        })
    }
}

#[expect(deprecated, reason = "it uses ring, as the API client does; the other provider needs CMake")]
fn acceptor(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<TlsAcceptor, Fatal> {
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}
