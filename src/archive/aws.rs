//! S3 by the standard credential chain: profiles, SSO, assumed roles, processes and instance roles.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use tokio::sync::Mutex;

use crate::runtime::block_on;

pub(super) const NO_CREDENTIALS: &str = "no AWS credentials were found";
/// Longer than a request takes, so that none is signed with credentials that expire under it.
const RENEWED_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Even keys that never expire get rotated in their file.
const LONGEST_USE: Duration = Duration::from_secs(900);

pub(super) fn builder() -> AmazonS3Builder {
    let mut builder = AmazonS3Builder::from_env();
    // Keys in variables come first in the chain, which is slow to set up.
    if builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some() {
        return builder;
    }
    let config = block_on(aws_config::from_env().load());
    let from_profile = [
        (AmazonS3ConfigKey::Region, config.region().map(AsRef::as_ref)),
        (AmazonS3ConfigKey::Endpoint, config.endpoint_url()),
    ];
    for (key, value) in from_profile {
        if let Some(value) = value.filter(|_| builder.get_config_value(&key).is_none()) {
            builder = builder.with_config(key, value);
        }
    }
    match config.credentials_provider() {
        Some(chain) => builder.with_credentials(Arc::new(Renewing { chain, current: Mutex::new(None) })),
        None => builder,
    }
}

#[derive(Debug)]
struct Renewing {
    chain: SharedCredentialsProvider,
    /// With when to ask again.
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

#[async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (mut current, now) = (self.current.lock().await, SystemTime::now());
        if current.as_ref().is_none_or(|(_, renewal)| *renewal <= now) {
            match (self.chain.provide_credentials().await, &mut *current) {
                (Ok(renewed), _) => {
                    let life = renewed
                        .expiry()
                        .map_or(Duration::MAX, |expiry| expiry.duration_since(now).unwrap_or_default());
                    *current = Some((
                        renewed,
                        now + life.saturating_sub(RENEWED_BEFORE_EXPIRY).max(life / 2).min(LONGEST_USE),
                    ));
                }
                (Err(_), Some((_, renewal))) => *renewal = now + RETRY_INTERVAL,
                (Err(_), None) => {}
            }
        }
        // Not the chain's own error: it can quote what a credential process printed.
        let failed = |message: &str| object_store::Error::Generic { store: "S3", source: message.into() };
        let (credentials, _) = current.as_ref().ok_or_else(|| failed(NO_CREDENTIALS))?;
        if credentials.expiry().is_some_and(|expiry| expiry <= now) {
            return Err(failed("the AWS credentials have expired, and could not be renewed"));
        }
        let (key_id, secret_key) =
            (credentials.access_key_id().into(), credentials.secret_access_key().into());
        Ok(Arc::new(AwsCredential { key_id, secret_key, token: credentials.session_token().map(Into::into) }))
    }
}
