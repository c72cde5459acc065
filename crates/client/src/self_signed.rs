//! Trust in an API server whose certificate is its own CA.

use std::sync::Arc;

use kube::Config;
use kube::client::ConfigExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// Some small clusters serve with the CA's own certificate, such as one from `openssl req -x509`. Go's clients
/// accept that and rustls does not. This verifier accepts exactly that certificate, and is otherwise as strict as rustls.
#[derive(Debug)]
pub(crate) struct SelfSignedServer {
    certificate: CertificateDer<'static>,
    standard: Arc<WebPkiServerVerifier>,
}

impl SelfSignedServer {
    /// `None` unless a trusted certificate has the server's own name, which `tls-server-name` overrides.
    pub(crate) fn of(config: &Config) -> Option<Self> {
        let host = config.tls_server_name.as_deref().or(config.cluster_url.host())?;
        let name = ServerName::try_from(host.trim_matches(['[', ']'])).ok()?;
        let trusted: Vec<_> = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
        let has_name = |certificate: &&CertificateDer| {
            (*certificate).try_into().is_ok_and(|parsed| verify_server_name(&parsed, &name).is_ok())
        };
        let certificate = trusted.iter().find(has_name)?.clone();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        let standard = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            config.rustls_client_config().ok()?.crypto_provider().clone(),
        );
        Some(Self { certificate, standard: standard.build().ok()? })
    }
}

impl ServerCertVerifier for SelfSignedServer {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.standard.verify_server_cert(presented, intermediates, name, ocsp, now) {
            // This is how rustls reports a CA used as an end entity. Expiry is checked earlier, and has its own error.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if *presented == self.certificate =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    fn self_signed(address: &str) -> Vec<u8> {
        let flags =
            "req -x509 -newkey ed25519 -nodes -keyout /dev/null -days 2 -subj /CN=k -outform DER -addext";
        Command::new("openssl")
            .args(flags.split(' '))
            .arg(format!("subjectAltName=IP:{address}"))
            .output()
            .unwrap()
            .stdout
    }

    #[test]
    fn the_configured_server_name_picks_the_certificate() {
        let (by_url, by_name) = (self_signed("127.0.0.1"), self_signed("127.0.0.2"));
        let mut config = Config::new("https://127.0.0.1".parse().unwrap());
        config.root_cert = Some(vec![by_url, by_name.clone()]);
        config.tls_server_name = Some("127.0.0.2".into());
        assert_eq!(SelfSignedServer::of(&config).unwrap().certificate, CertificateDer::from(by_name));
    }

    #[test]
    fn only_the_trusted_certificate_passes_and_only_for_its_name_and_lifetime() {
        let trusting = |certificate: &[u8]| {
            let mut config = Config::new("https://127.0.0.1".parse().unwrap());
            config.root_cert = Some(vec![certificate.into()]);
            SelfSignedServer::of(&config)
        };
        assert!(trusting(&self_signed("127.0.0.2")).is_none());

        let (trusted, impostor) = (self_signed("127.0.0.1"), self_signed("127.0.0.1"));
        let passes = |presented: &[u8], days_on: u64| {
            let then =
                UnixTime::since_unix_epoch(Duration::from_secs(UnixTime::now().as_secs() + days_on * 86400));
            let name = "127.0.0.1".try_into().unwrap();
            trusting(&trusted).unwrap().verify_server_cert(&presented.into(), &[], &name, &[], then).is_ok()
        };
        assert_eq!([passes(&trusted, 1), passes(&trusted, 3), passes(&impostor, 1)], [true, false, false]);
    }
}
