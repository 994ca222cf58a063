//! Connection settings as libpq takes them: a URL or a keyword string, over the `PG*` variables.
//! No error here repeats the string, since it may hold a password.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};
use crate::model::nearest;

/// Each keyword and its variable.
const KEYWORDS: [(&str, &str); 13] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
];

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Has no `Debug`, so that the password cannot be logged by accident.
#[derive(Clone)]
pub struct Source {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) user: String,
    pub(super) database: String,
    pub(super) password: Option<String>,
    pub(super) options: String,
    pub(super) application_name: String,
    pub(super) connect_timeout: Duration,
    pub(super) ssl_mode: SslMode,
    pub(super) root_certificates: Option<PathBuf>,
    pub(super) client_certificate: Option<(PathBuf, PathBuf)>,
}

type Keywords = BTreeMap<String, String>;

impl Source {
    pub fn new(text: Option<&str>) -> Result<Source> {
        if text.is_none() && KEYWORDS[..4].iter().all(|(_, variable)| std::env::var_os(variable).is_none()) {
            return Err(Error::settings(
                "no source is set; pass --source postgres://user@host/database, or set WALDEN_SOURCE or PGHOST",
            ));
        }
        Self::parse(text.unwrap_or_default().trim(), |variable| std::env::var(variable).ok())
            .map_err(|cause| Error::settings(format_args!("the source is not usable: {cause}")))
    }

    fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Source, String> {
        let given = match text.split_once("://") {
            Some((scheme, rest)) if ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) => {
                url(rest)
            }
            Some((scheme, _)) if !scheme.contains('=') => None,
            _ => keyword_string(text),
        };
        let given =
            given.ok_or("write it as postgres://user:password@host:5432/database or as 'host=… dbname=…'")?;
        let known = || KEYWORDS.iter().map(|(keyword, _)| keyword.to_string());
        if let Some(unknown) = given.keys().find(|key| known().all(|keyword| keyword != **key)) {
            // An unescaped password can end up here, so only what looks like a keyword is shown.
            return Err(
                match nearest(unknown, known()).filter(|near| strsim::osa_distance(near, unknown) <= 2) {
                    Some(near) => {
                        format!("it has a parameter that walden does not know; did you mean {near}?")
                    }
                    None => format!(
                        "it has a parameter that walden does not know; it takes {}",
                        known().collect::<Vec<_>>().join(", ")
                    ),
                },
            );
        }
        let get = |key: &str| {
            let from_variable = || variable(KEYWORDS.iter().find(|(keyword, _)| *keyword == key)?.1);
            given
                .get(key)
                .filter(|value| !value.is_empty())
                .cloned()
                .or_else(from_variable)
                .filter(|value| !value.is_empty())
        };
        let number = |key: &str, default| {
            get(key)
                .map_or(Ok(default), |text| text.parse::<u16>())
                .map_err(|_| format!("its {key} is not one number"))
        };
        if get("channel_binding").is_some_and(|mode| mode == "require") {
            return Err("walden has no channel binding; use sslmode=verify-full in its place".into());
        }
        let root_certificates = get("sslrootcert").map(PathBuf::from);
        let ssl_mode = match get("sslmode").map(|mode| mode.to_ascii_lowercase()).as_deref() {
            Some("disable") => SslMode::Disable,
            None | Some("allow" | "prefer") => SslMode::Prefer,
            Some("require") if root_certificates.is_none() => SslMode::Require,
            Some("require" | "verify-ca") => SslMode::VerifyCa,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) => {
                return Err("its sslmode is not disable, prefer, require, verify-ca or verify-full".into());
            }
        };
        let user = get("user").or_else(|| whoami::username().ok()).ok_or("it names no user")?;
        Ok(Source {
            host: get("host").unwrap_or_else(|| "localhost".into()),
            port: number("port", 5432)?,
            database: get("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: get("password"),
            options: get("options").unwrap_or_default(),
            application_name: get("application_name").unwrap_or_else(|| "walden".into()),
            connect_timeout: match number("connect_timeout", 15)? {
                0 => Duration::MAX,
                seconds => Duration::from_secs(seconds.into()),
            },
            ssl_mode,
            root_certificates,
            client_certificate: get("sslcert")
                .zip(get("sslkey"))
                .map(|(cert, key)| (cert.into(), key.into())),
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}/{}", self.host, self.port, self.database)
    }
}

/// What follows the scheme. The credentials end at the last `@`, since people paste passwords
/// without escaping them, unless that one is in a parameter's value.
fn url(text: &str) -> Option<Keywords> {
    let starts_parameter =
        |at: &usize| KEYWORDS.iter().any(|(keyword, _)| text[at + 1..].starts_with(&format!("{keyword}=")));
    let parameters = text.match_indices('?').map(|(at, _)| at).find(starts_parameter).unwrap_or(text.len());
    let (credentials, rest) =
        text[..parameters].rfind('@').map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (address, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = match address.strip_prefix('[') {
        Some(bracketed) => {
            bracketed.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':')))?
        }
        None => address.split_once(':').unwrap_or((address, "")),
    };
    let parts =
        [("user", user), ("password", password), ("host", host), ("port", port), ("dbname", database)];
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let decoded =
        |(key, value): (&str, &str)| Some((key.into(), percent_decode_str(value).decode_utf8().ok()?.into()));
    parts.into_iter().map(Some).chain(pairs).map(|pair| decoded(pair?)).collect()
}

fn keyword_string(mut text: &str) -> Option<Keywords> {
    let mut keywords = Keywords::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let (mut characters, mut value) = (quoted.unwrap_or(rest.trim_start()).chars(), String::new());
        loop {
            match (characters.next(), quoted) {
                (Some('\\'), _) => value.push(characters.next()?),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(space), None) if space.is_whitespace() => break,
                (next, _) => value.push(next?),
            }
        }
        keywords.insert(key.trim().into(), value);
        text = characters.as_str().trim_start();
    }
    Some(keywords)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<String, String> {
        let variable = |name: &str| (name == "PGUSER").then(|| "fallback".to_string());
        let source = Source::parse(text, variable)?;
        Ok(format!("{}|{}|{source}", source.user, source.password.as_deref().unwrap_or_default()))
    }

    #[test]
    fn urls_and_keyword_strings() {
        for (text, meant) in [
            ("postgres://u:p%40ss@h:1/d", "u|p@ss|h:1/d"),
            ("POSTGRESQL://u:p@s/s?#:@h/d?sslmode=require", "u|p@s/s?#:|h:5432/d"),
            ("postgres://[::1]:2/d?user=a@b", "a@b||::1:2/d"),
            ("postgres:///d?host=/run/pg", "fallback||/run/pg:5432/d"),
            (r"host = h password='a \' b' dbname=x\ y", "fallback|a ' b|h:5432/x y"),
        ] {
            assert_eq!(parsed(text).as_deref(), Ok(meant), "{text}");
        }
    }

    #[test]
    fn errors_never_show_the_password() {
        for text in [
            "mysql://u:hunter2@h",
            "postgres://u:hunter2",
            "password=a hunter2=b",
            "u:hunter2@h",
            "password='hunter2",
        ] {
            assert!(!parsed(text).unwrap_err().contains("hunter2"), "{text}");
        }
        assert!(parsed("postgres://h/d?sslmod=require").unwrap_err().contains("did you mean sslmode?"));
    }
}
