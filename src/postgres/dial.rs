//! Opens a socket to the source and, as `sslmode` says, TLS on it. Both kinds of connection start here.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::Source;
use super::source::SslMode;
use crate::error::{Error, Result};

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// Run on every connection, since settings on the database or the role would change how values
/// print, or cut our long sessions short. Names that a server does not know are passed over.
pub(super) const SESSION_SETTINGS: &str = "
    select pg_catalog.set_config(name, value, false)
    from (values
        ('search_path', ''), ('standard_conforming_strings', 'on'), ('quote_all_identifiers', 'off'),
        ('DateStyle', 'ISO, YMD'), ('IntervalStyle', 'postgres'), ('TimeZone', 'UTC'),
        ('extra_float_digits', '3'), ('bytea_output', 'hex'), ('lc_monetary', 'C'),
        ('row_security', 'off'), ('synchronous_commit', 'local'), ('jit', 'off'),
        ('default_transaction_read_only', 'off'), ('default_transaction_isolation', 'read committed'),
        ('statement_timeout', '0'), ('transaction_timeout', '0'), ('lock_timeout', '0'),
        ('idle_in_transaction_session_timeout', '0'), ('idle_session_timeout', '0')
    ) as pinned (name, value)
    where pg_catalog.current_setting(name, true) is not null";

/// Limits `connecting`, which is [`dial`] and the log-in after it, to `connect_timeout`.
pub(super) async fn in_time<T>(source: &Source, connecting: impl Future<Output = Result<T>>) -> Result<T> {
    let connected = tokio::time::timeout(source.connect_timeout, connecting).await;
    connected.unwrap_or_else(|_| Err(unreachable(source, io::ErrorKind::TimedOut.into())))
}

pub(super) async fn dial(source: &Source) -> Result<Box<dyn Socket>> {
    let failed = |error| unreachable(source, error);
    if source.host.starts_with('/') {
        let path = format!("{}/.s.PGSQL.{}", source.host, source.port);
        return Ok(Box::new(UnixStream::connect(path).await.map_err(failed)?));
    }
    let mut socket = TcpStream::connect((&*source.host, source.port)).await.map_err(failed)?;
    socket.set_nodelay(true)?;
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    SockRef::from(&socket).set_tcp_keepalive(&probes)?;
    if source.ssl_mode == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(failed)?;
    match socket.read_u8().await.map_err(failed)? {
        b'S' => {}
        b'N' if source.ssl_mode == SslMode::Prefer => return Ok(Box::new(socket)),
        b'N' => {
            return Err(Error::settings(format_args!(
                "{source} has no TLS; turn on ssl there, or lower sslmode"
            )));
        }
        _ => {
            return Err(Error::settings(format_args!(
                "what answers at {source} is not PostgreSQL; check the port"
            )));
        }
    }
    let name = ServerName::try_from(source.host.clone()).map_err(|error| bad_tls(source, &error))?;
    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls_config(source)?));
    match connector.connect(name, socket).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(bad_tls(source, &error)),
        Err(error) => Err(failed(error)),
    }
}

fn unreachable(source: &Source, error: io::Error) -> Error {
    Error::transient(format_args!(
        "cannot connect to {source}: {error}; check the host and port, and that the server is up"
    ))
}

fn bad_tls(source: &Source, error: &dyn std::fmt::Display) -> Error {
    Error::settings(format_args!(
        "TLS with {source} failed: {error}; check sslmode, sslrootcert, sslcert and sslkey"
    ))
}

fn tls_config(source: &Source) -> Result<ClientConfig> {
    let unreadable =
        |path: &Path, error| bad_tls(source, &format_args!("cannot read {}: {error}", path.display()));
    let certificates = |path: &Path| {
        CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|error| unreadable(path, error))
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match source.root_certificates.as_deref() {
        _ if source.ssl_mode < SslMode::VerifyCa => Vec::new(),
        Some(path) if path != "system" => certificates(path)?,
        // Anyone can get a certificate from a public authority, so without the name it proves nothing.
        _ if source.ssl_mode == SslMode::VerifyCa => {
            return Err(bad_tls(
                source,
                &"the system's authorities can be trusted only with sslmode=verify-full",
            ));
        }
        _ => rustls_native_certs::load_native_certs().certs,
    });
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier =
        Verifier { mode: source.ssl_mode, roots, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| bad_tls(source, &error))?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = &source.client_certificate else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    builder.with_client_auth_cert(certificates(certificate)?, key).map_err(|error| bad_tls(source, &error))
}

/// Checks as much of the server's certificate as `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    mode: SslMode,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= SslMode::VerifyCa {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            if self.mode == SslMode::VerifyFull {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signature(|| verify_tls12_signature(message, certificate, signature, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signature(|| verify_tls13_signature(message, certificate, signature, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// A signature by a key that nobody vouches for proves nothing, and checking it would refuse
    /// the version 1 certificates that many self-signed servers have.
    fn signature(
        &self,
        verify: impl Fn() -> Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.mode >= SslMode::VerifyCa { verify() } else { Ok(HandshakeSignatureValid::assertion()) }
    }
}
