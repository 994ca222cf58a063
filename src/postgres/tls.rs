//! TLS to the source, checked as far as `sslmode` asks.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc5912::*;
use x509_cert::der::{Decode, Encode};

use super::Source;
use super::source::SslMode;
use crate::error::{Error, Result};

/// What binds a SCRAM log-in to this certificate: its hash by its own signature's function (RFC 5929).
pub(super) fn end_point(certificate: &CertificateDer) -> Option<Vec<u8>> {
    Some(match parse(certificate).ok()?.signature_algorithm().oid {
        SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 => Sha512::digest(certificate).to_vec(),
        SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 => Sha384::digest(certificate).to_vec(),
        SHA_256_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_256 | SHA_1_WITH_RSA_ENCRYPTION => {
            Sha256::digest(certificate).to_vec()
        }
        _ => return None,
    })
}

pub(super) fn bad_tls(source: &Source, error: &dyn std::fmt::Display) -> Error {
    Error::settings(format_args!(
        "TLS with {source} failed: {error}; check sslmode, sslrootcert, sslcert and sslkey"
    ))
}

pub(super) fn config(source: &Source) -> Result<ClientConfig> {
    let unreadable =
        |path: &Path, error| bad_tls(source, &format_args!("cannot read {}: {error}", path.display()));
    let certificates = |path: &Path| {
        CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|error| unreadable(path, error))
    };
    let mut roots = RootCertStore::empty();
    let trusted = match source.root_certificates.as_deref() {
        _ if source.ssl_mode < SslMode::VerifyCa => Vec::new(),
        Some(path) if path != "system" => certificates(path)?,
        Some(_) => rustls_native_certs::load_native_certs().certs,
        None => {
            return Err(bad_tls(
                source,
                &"there is no ~/.postgresql/root.crt; name a file, or use sslrootcert=system",
            ));
        }
    };
    roots.add_parsable_certificates(trusted.clone());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier {
        mode: source.ssl_mode,
        roots,
        trusted,
        algorithms: provider.signature_verification_algorithms,
    };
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
    trusted: Vec<CertificateDer<'static>>,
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
            // A self-signed certificate that is itself trusted is no chain, and the library would refuse it.
            let expiry = parse(certificate)?.tbs_certificate().validity().not_after.to_unix_duration();
            let is_trusted = self.trusted.contains(certificate) && now.as_secs() < expiry.as_secs();
            let certificate = ParsedCertificate::try_from(certificate)?;
            if !is_trusted {
                verify_server_cert_signed_by_trust_anchor(
                    &certificate,
                    &self.roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.mode == SslMode::VerifyFull {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    // In every mode the server must hold its certificate's key, or channel binding would prove nothing.
    // The library's own checks refuse the version 1 certificates that many self-signed servers have.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = self
            .algorithms
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signature.scheme)
            .flat_map(|(_, all)| *all);
        let certificate = parse(certificate)?;
        let key = certificate.tbs_certificate().subject_public_key_info();

        let key = key.subject_public_key.raw_bytes();
        let verified = algorithms
            .into_iter()
            .any(|algorithm| algorithm.verify_signature(key, message, signature.signature()).is_ok());
        verified.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let certificate = parse(certificate)?;
        let key = certificate.tbs_certificate().subject_public_key_info();

        let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(certificate: &CertificateDer) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}
