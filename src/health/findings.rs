//! What `doctor` finds.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A run would stop.
    Blocker,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    pub finding: String,
    pub remedy: String,
}

impl Finding {
    /// From an error's message, which has its remedy after the first semicolon that is in no name.
    pub fn from_message(severity: Severity, check: &'static str, message: &str) -> Finding {
        let is_outside_names =
            |(at, _): &(usize, &str)| message[..*at].matches('"').count().is_multiple_of(2);
        let end = message.match_indices("; ").find(is_outside_names).map_or(message.len(), |(at, _)| at);
        Finding {
            severity,
            check,
            finding: message[..end].into(),
            remedy: message[end..].trim_start_matches("; ").into(),
        }
    }
}
