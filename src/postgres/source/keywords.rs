//! Gathers libpq's keywords from where it would: a URL or a keyword string, then a service file,
//! then the `PG*` variables. No error here repeats the text, since it may hold a password.

use std::collections::BTreeMap;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::model::nearest;

pub(super) type Keywords = BTreeMap<String, String>;
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Each keyword and its variable.
const KEYWORDS: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
];

/// What walden decides for itself, and which protects nothing.
const IGNORED: [&str; 8] = [
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "replication",
    "tcp_user_timeout",
];

pub(super) fn gather(text: &str, variable: Variables) -> Result<Keywords, String> {
    let given = match text.split_once("://") {
        Some((scheme, rest)) if ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) => {
            url(rest)
        }
        Some((scheme, _)) if !scheme.contains('=') => None,
        _ => keyword_string(text),
    };
    let mut keywords =
        given.ok_or("write it as postgres://user:password@host:5432/database or as 'host=… dbname=…'")?;
    keywords.retain(|_, value| !value.is_empty());
    if let Some(name) = keywords.get("service").cloned().or_else(|| variable("PGSERVICE")) {
        keywords = service(&name, variable)?.into_iter().chain(keywords).collect();
    }
    keywords.retain(|key, value| !IGNORED.contains(&&**key) && (key != "gssencmode" || value == "require"));
    let known = || KEYWORDS.iter().map(|(keyword, _)| keyword.to_string());
    if let Some(unknown) = keywords.keys().find(|key| known().all(|keyword| keyword != **key)) {
        // An unescaped password can end up here, so only what looks like a keyword is shown.
        let hint = match nearest(unknown, known()).filter(|near| strsim::osa_distance(near, unknown) <= 2) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("it takes {}", known().collect::<Vec<_>>().join(", ")),
        };
        return Err(format!("it has a parameter that walden does not know; {hint}"));
    }
    // These tighten what libpq accepts, so passing over them would be less safe than the user thinks.
    let unmet = ["PGREQUIREAUTH", "PGREQUIREPEER", "PGSSLCRL", "PGSSLCRLDIR"]
        .into_iter()
        .find(|name| variable(name).is_some());
    let unmet = unmet
        .or((variable("PGGSSENCMODE").as_deref() == Some("require")).then_some("PGGSSENCMODE"))
        .or((variable("PGSSLMINPROTOCOLVERSION").as_deref() == Some("TLSv1.3"))
            .then_some("PGSSLMINPROTOCOLVERSION"))
        .or(in_home(".postgresql/root.crl", variable)
            .filter(|path| path.exists())
            .map(|_| "~/.postgresql/root.crl"));
    if let Some(setting) = unmet {
        return Err(format!("walden cannot enforce {setting}; remove it for walden if that is acceptable"));
    }
    let from_variables =
        KEYWORDS.iter().filter_map(|(keyword, name)| Some((keyword.to_string(), variable(name)?)));
    Ok(from_variables.chain(keywords).collect())
}

pub(super) fn in_home(name: &str, variable: Variables) -> Option<PathBuf> {
    Some(PathBuf::from(variable("HOME")?).join(name))
}

fn service(name: &str, variable: Variables) -> Result<Keywords, String> {
    let own = variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| in_home(".pg_service.conf", variable));
    let shared = variable("PGSYSCONFDIR").map(|folder| PathBuf::from(folder).join("pg_service.conf"));
    let section = |path| {
        let text = std::fs::read_to_string(path).ok()?;
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.find(|line| *line == format!("[{name}]"))?;
        let settings = lines
            .take_while(|line| !line.starts_with('['))
            .map(|line| line.split_once('=').unwrap_or((line, "")));
        Some(settings.map(|(key, value)| (key.trim().into(), value.trim().into())).collect())
    };
    let missing =
        || format!("there is no service {name:?} in PGSERVICEFILE, ~/.pg_service.conf or PGSYSCONFDIR");
    own.into_iter().chain(shared).find_map(section).ok_or_else(missing)
}

/// What follows the scheme. The credentials end at the last `@`, since people paste passwords
/// without escaping them, unless that one is in a parameter's value.
fn url<'a>(text: &'a str) -> Option<Keywords> {
    let starts_parameter =
        |at: &usize| KEYWORDS.iter().any(|(keyword, _)| text[at + 1..].starts_with(&format!("{keyword}=")));
    let parameters = text.match_indices('?').map(|(at, _)| at).find(starts_parameter).unwrap_or(text.len());
    let (credentials, rest) =
        text[..parameters].rfind('@').map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (address, database) = rest.split_once('/').unwrap_or((rest, ""));
    let host_and_port = |address: &'a str| match address.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':'))),
        None => Some(address.split_once(':').unwrap_or((address, ""))),
    };
    let (hosts, ports): (Vec<_>, Vec<_>) = address.split(',').map(host_and_port).collect::<Option<_>>()?;
    let (host, port) =
        (&*hosts.join(","), &*if ports.concat().is_empty() { String::new() } else { ports.join(",") });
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
