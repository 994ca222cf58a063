//! An ordinary connection, for the catalog and for set-up.

use tokio_postgres::config::SslMode;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row};

use super::Source;
use super::dial::{SESSION_SETTINGS, dial, in_time};
use super::errors::{LOCK_NOT_AVAILABLE, unexpected};
use crate::error::Result;
use crate::runtime::{block_on, spawn};

/// The application's own statements queue behind a lock that we wait for, so we wait only briefly.
const LOCK_TIMEOUT: &str = "set lock_timeout = '1s'";

pub(super) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

pub struct Sql {
    client: Client,
    pub(super) version: u32,
}

impl Sql {
    pub fn connect(source: &Source) -> Result<Sql> {
        let mut config = Config::new();
        // `dial` has seen to TLS already.
        config.user(&source.user).dbname(&source.database).ssl_mode(SslMode::Disable);
        config.application_name(&source.application_name).options(&source.options);
        if let Some(password) = &source.password {
            config.password(password);
        }
        let connecting = async { Ok(config.connect_raw(dial(source).await?, NoTls).await?) };
        let (client, connection) = block_on(in_time(source, connecting))?;
        spawn(connection);
        let mut sql = Sql { client, version: 0 };
        sql.execute(&format!("{SESSION_SETTINGS}; {LOCK_TIMEOUT}"))?;
        sql.version = sql.row("select current_setting('server_version_num')::oid", &[])?.try_get(0)?;
        Ok(sql)
    }

    pub fn major_version(&self) -> u32 {
        self.version / 10_000
    }

    pub(super) fn execute(&self, statements: &str) -> Result<()> {
        Ok(block_on(self.client.batch_execute(statements))?)
    }

    /// False if a lock was not to be had in time.
    pub(super) fn execute_unless_locked(&self, statements: &str) -> Result<bool> {
        Ok(unless_locked(block_on(self.client.batch_execute(statements)))?.is_some())
    }

    pub(super) fn rows(&self, query: &str, parameters: &[Parameter]) -> Result<Vec<Row>> {
        Ok(block_on(self.client.query_typed(query, parameters))?)
    }

    pub(super) fn rows_unless_locked(
        &self,
        query: &str,
        parameters: &[Parameter],
    ) -> Result<Option<Vec<Row>>> {
        unless_locked(block_on(self.client.query_typed(query, parameters)))
    }

    pub(super) fn row(&self, query: &str, parameters: &[Parameter]) -> Result<Row> {
        self.rows(query, parameters)?.pop().ok_or_else(|| unexpected("empty result"))
    }
}

fn unless_locked<T>(result: Result<T, tokio_postgres::Error>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code().is_some_and(|state| state.code() == LOCK_NOT_AVAILABLE) => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Parses a value that the server printed, such as an LSN.
pub(super) fn parsed<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| unexpected("value"))
}
