//! Sorts the server's errors by what the user should do, and says it.

use crate::error::{Error, Failure, causes};

pub(super) const LOCK_NOT_AVAILABLE: &str = "55P03";
pub(super) const OBJECT_IN_USE: &str = "55006";

pub(super) const POOLER: &str = "a connection pooler cannot replicate; connect to the server itself";

/// Ends the error of a server that is stopping or starting, in whatever language it says so.
pub const NOT_NOW: &str = "it takes no connections now";

/// An error that the server sent.
#[derive(Debug, Clone)]
pub(super) struct Refusal {
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
}

impl From<Refusal> for Error {
    fn from(Refusal { code, message, detail }: Refusal) -> Error {
        let about_replication =
            ["replication", "WAL sender", "walsender"].iter().any(|word| message.contains(word));
        // Decoding goes by the catalog and the WAL of the time, so these would come back at every try.
        if (code == "42704" && message.contains("publication"))
            || (code == "58P01" && message.contains("WAL segment"))
        {
            return Error::stream_lost(format_args!("the slot cannot be read on ({message})"));
        }
        let (failure, remedy) = match &*code {
            "28P01" => (Failure::Settings, "correct the password in --source or PGPASSWORD"),
            "28000" => (Failure::Settings, "check the user in --source, and the server's pg_hba.conf"),
            "3D000" => (Failure::Settings, "correct the database in --source"),
            "42501" if about_replication => (Failure::Settings, "run ALTER ROLE … REPLICATION for this user"),
            "42501" => (Failure::Settings, "grant the privilege, or use a role that has it"),
            "53400" if about_replication => {
                (Failure::Settings, "drop an unused slot, or raise max_replication_slots")
            }
            "53300" if message.contains("max_wal_senders") => (Failure::Transient, "raise max_wal_senders"),
            "57P03" => (Failure::Transient, NOT_NOW),
            "08P01" if message.contains("unsupported startup parameter") => (Failure::Settings, POOLER),
            _ => (Failure::Transient, ""),
        };
        let detail = detail.map(|detail| format!(" ({})", detail.trim_end_matches('.'))).unwrap_or_default();
        let separator = if remedy.is_empty() { "" } else { "; " };
        Error::new(failure, format_args!("the source says: {message}{detail}{separator}{remedy}"))
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        match error.as_db_error() {
            Some(refused) => {
                let (code, message) = (refused.code().code().into(), refused.message().into());
                Refusal { code, message, detail: refused.detail().map(Into::into) }.into()
            }
            None if causes(&error).contains("password missing") => password_missing(),
            None if causes(&error).contains("channel binding") => super::dial::unbound(),
            None => connection_lost(causes(&error)),
        }
    }
}

pub(super) fn password_missing() -> Error {
    Error::settings("the source wants a password; put it in --source, PGPASSWORD or ~/.pgpass")
}

pub(super) fn connection_lost(cause: impl std::fmt::Display) -> Error {
    Error::transient(format_args!("lost the connection to the source: {cause}"))
}

pub(super) fn unexpected(what: &str) -> Error {
    Error::transient(format_args!("the source sent an unexpected {what}; is there a pooler in between?"))
}
