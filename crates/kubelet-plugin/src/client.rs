//! The connection to the API server.

use std::error::Error;
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use hyper_util::rt::TokioExecutor;
use k8s_openapi::serde::de::DeserializeOwned;
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, Resource};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

type BoxError = Box<dyn Error + Send + Sync>;

/// Longer than a watch lasts, so it only ends one whose server vanished without a word.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

/// A client for this kubeconfig, or else for `$KUBECONFIG` or the pod's service account.
///
/// It has no rate limit, and does not retry: each caller does that, within its own deadline.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client, BoxError> {
    connect_in_context(kubeconfig, None).await
}

/// Like [`connect`], with one of the kubeconfig's contexts in place of its current one.
pub async fn connect_in_context(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Client, BoxError> {
    let choice = KubeConfigOptions { context: context.map(String::from), ..Default::default() };
    let mut config = match (kubeconfig, context) {
        (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
        (None, None) => Config::infer().await?,
    };
    (config.default_retry, config.read_timeout) = (false, Some(READ_TIMEOUT));
    let Some(verifier) = SelfSignedServer::of(&config) else { return Ok(Client::try_from(config)?) };

    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    let connector =
        hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().build();
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, config.default_namespace))
}

/// Watches the objects that these fields select, for good, and backs off while the server fails.
///
/// A new list shows by its first `InitApply` after an error or an `InitDone`: there are no `Init` events.
pub fn watch<K>(api: Api<K>, fields: &str) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // Each new attempt starts with `Init`, which would pass for a success and end the back-off.
    let is_news = |event: &watcher::Result<_>| std::future::ready(!matches!(event, Ok(watcher::Event::Init)));
    watcher(api, watcher::Config::default().fields(fields)).filter(is_news).default_backoff()
}

/// Some small clusters serve with the CA's own certificate, as `openssl req -x509` makes one. Go's
/// clients accept that and rustls does not. This accepts that very certificate, and is otherwise as strict.
#[derive(Debug)]
struct SelfSignedServer {
    certificate: CertificateDer<'static>,
    usual: Arc<WebPkiServerVerifier>,
}

impl SelfSignedServer {
    /// `None` unless a trusted certificate has the server's own name.
    fn of(config: &Config) -> Option<Self> {
        let name = ServerName::try_from(config.cluster_url.host()?.trim_matches(['[', ']'])).ok()?;
        let trusted: Vec<_> = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
        let has_name = |certificate: &&CertificateDer| {
            (*certificate).try_into().is_ok_and(|parsed| verify_server_name(&parsed, &name).is_ok())
        };
        let certificate = trusted.iter().find(has_name)?.clone();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        let usual = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            config.rustls_client_config().ok()?.crypto_provider().clone(),
        );
        Some(Self { certificate, usual: usual.build().ok()? })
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
        match self.usual.verify_server_cert(presented, intermediates, name, ocsp, now) {
            // "A CA used as an end entity". Expiry is checked before that, and has its own error.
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
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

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
