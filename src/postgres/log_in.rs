//! Logs our own connection in: trust, a certificate, a password, MD5 or SCRAM.

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;

use super::dial::unbound;
use super::errors::{connection_lost, password_missing, unexpected};
use super::frames::refusal;
use super::wire::Link;
use super::{Source, source};
use crate::error::{Error, Result};

impl Link {
    /// Returns the backend's process id.
    pub async fn log_in(&mut self, source: &Source, replication: &str) -> Result<i32> {
        let parameters = [
            ("user", &*source.user),
            ("database", &source.database),
            ("application_name", &source.application_name),
            ("options", &source.options),
            ("replication", replication),
            ("client_encoding", "UTF8"),
        ];
        self.send(|out| frontend::startup_message(parameters, out)).await?;
        let (mut pid, mut bound) = (0, false);
        loop {
            match self.frame().await? {
                (b'R', request) => bound |= self.authenticate(source, request, bound).await?,
                (b'K', mut key) => pid = key.try_get_i32().unwrap_or_default(),
                (b'E', body) => return Err(refusal(&body).into()),
                (b'Z', _) => return Ok(pid),
                _ => {}
            }
        }
    }

    /// Returns whether the log-in is now `bound` to the TLS channel.
    async fn authenticate(&mut self, source: &Source, mut request: Bytes, bound: bool) -> Result<bool> {
        let password = || source.host().password.as_deref().map(str::as_bytes).ok_or_else(password_missing);
        let method = request.try_get_u32().unwrap_or(u32::MAX);
        let offers_binding = method == 10
            && request.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        let binds = offers_binding && self.socket.end_point.is_some();
        if source.channel_binding == source::ChannelBinding::Require && !binds && !(method == 0 && bound) {
            return Err(unbound());
        }
        match (method, request.first_chunk()) {
            (0, _) => {}
            (3, _) => {
                let password = password()?;
                self.send(|out| frontend::password_message(password, out)).await?
            }
            (5, Some(salt)) => {
                let hash = md5_hash(source.user.as_bytes(), password()?, *salt);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?
            }
            (10, _) => {
                let (mechanism, binding) = match self.socket.end_point.clone() {
                    Some(end_point) if binds => {
                        (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(end_point))
                    }
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                let mut scram = ScramSha256::new(password()?, binding);
                self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
                scram.update(&self.scram_step().await?).map_err(connection_lost)?;
                self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                scram.finish(&self.scram_step().await?).map_err(connection_lost)?
            }
            _ => {
                return Err(Error::settings(
                    "the source wants a kind of log-in that walden lacks; allow scram-sha-256 in pg_hba.conf",
                ));
            }
        }
        Ok(binds)
    }

    async fn scram_step(&mut self) -> Result<Bytes> {
        match self.frame().await? {
            (b'R', body) if body.len() >= 4 => Ok(body.slice(4..)),
            (b'E', body) => Err(refusal(&body).into()),
            _ => Err(unexpected("message during log-in")),
        }
    }
}
