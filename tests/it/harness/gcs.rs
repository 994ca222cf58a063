//! A fake of Cloud Storage's XML API with one bucket, `lake`: objects, generation preconditions,
//! paged listing, and the limit of one write a second to a name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use base64::Engine;
use percent_encoding::percent_decode_str;
use tempfile::TempDir;
use tiny_http::{Header, Method, Request, Response, Server};

use super::succeed;

const ACCOUNT: &str = "walden@project.invalid";
/// Far below the real 1,000, so that every listing of any size is paged.
const PAGE: usize = 3;

pub struct Gcs {
    server: Arc<Server>,
    folder: TempDir,
    expired: Arc<AtomicBool>,
}

type Objects = BTreeMap<String, (Vec<u8>, Instant)>;

impl Gcs {
    pub fn start() -> Gcs {
        let (server, folder) = (Arc::new(Server::http("127.0.0.1:0").unwrap()), tempfile::tempdir().unwrap());
        let key = succeed(Command::new("openssl").args(["genpkey", "-algorithm", "RSA"]));
        let account = serde_json::json!({"type": "service_account", "client_email": ACCOUNT, "private_key_id": "1", "private_key": key});
        std::fs::write(folder.path().join("account.json"), account.to_string()).unwrap();
        let (requests, mut objects) = (server.clone(), Objects::new());
        let expired = Arc::new(AtomicBool::new(false));
        let is_expired = expired.clone();
        std::thread::spawn(move || {
            for mut request in requests.incoming_requests() {
                let (status, body) = match is_expired.load(Ordering::SeqCst) {
                    true => (400, b"<Error><Code>ExpiredToken</Code></Error>".to_vec()),
                    false => answer(&mut request, &mut objects),
                };
                let headers =
                    ["ETag: \"1\"", "x-goog-generation: 1", "Last-Modified: Sat, 02 Jan 2027 00:00:00 GMT"];
                let response =
                    Response::from_data(body).with_status_code(status).with_chunked_threshold(usize::MAX);
                let _ = request.respond(headers.iter().fold(response, |response, header| {
                    response.with_header(header.parse::<Header>().unwrap())
                }));
            }
        });
        Gcs { server, folder, expired }
    }

    pub fn expire_tokens(&self, expired: bool) {
        self.expired.store(expired, Ordering::SeqCst);
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    pub fn account_file(&self) -> String {
        self.folder.path().join("account.json").display().to_string()
    }
}

impl Drop for Gcs {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn answer(request: &mut Request, objects: &mut Objects) -> (u16, Vec<u8>) {
    let error = |status, code: &str| (status, format!("<Error><Code>{code}</Code></Error>").into_bytes());
    let mut body = Vec::new();
    let whole = request.as_reader().read_to_end(&mut body).is_ok()
        && request.body_length().is_none_or(|length| length == body.len());
    let header = |name: &'static str| {
        request.headers().iter().find(|header| header.field.equiv(name)).map(|header| header.value.as_str())
    };
    let claims = header("Authorization").and_then(|token| {
        base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()
    });
    let (path, query) = request.url().split_once('?').unwrap_or((request.url(), ""));
    let path = percent_decode_str(&path[1..]).decode_utf8().unwrap();
    let (bucket, name) = path.split_once('/').unwrap_or((&path, ""));
    match (request.method(), objects.get(name)) {
        _ if !claims.is_some_and(|claims| String::from_utf8_lossy(&claims).contains(ACCOUNT)) => {
            error(401, "AuthenticationRequired")
        }
        _ if bucket != "lake" => error(404, "NoSuchBucket"),
        _ if !whole => error(400, "IncompleteBody"),
        (Method::Get, _) if name.is_empty() => {
            (200, list(objects, url::form_urlencoded::parse(query.as_bytes()).into_owned().collect()).into())
        }
        (Method::Get, Some((content, _))) => (200, content.clone()),
        (Method::Put, Some(_)) if header("x-goog-if-generation-match") == Some("0") => {
            error(412, "PreconditionFailed")
        }
        (Method::Put, Some((_, written))) if written.elapsed() < Duration::from_secs(1) => {
            error(429, "SlowDown")
        }
        (Method::Put, _) => {
            objects.insert(name.into(), (body, Instant::now()));
            (200, Vec::new())
        }
        (Method::Delete, Some(_)) => {
            objects.remove(name);
            (204, Vec::new())
        }
        _ => error(404, "NoSuchKey"),
    }
}

fn list(objects: &Objects, query: HashMap<String, String>) -> String {
    let parameter = |name: &str| query.get(name).map_or("", String::as_str);
    let (prefix, after) =
        (parameter("prefix"), parameter("start-after").max(parameter("continuation-token")));
    let entry = |name: &str| match name[prefix.len()..].find('/').filter(|_| parameter("delimiter") == "/") {
        Some(slash) => name[..prefix.len() + slash + 1].to_string(),
        None => name.to_string(),
    };
    let entries: BTreeSet<_> = objects
        .keys()
        .filter(|name| name.starts_with(prefix))
        .map(|name| entry(name))
        .filter(|name| **name > *after)
        .collect();
    let mut xml = String::from("<ListBucketResult>");
    xml.extend(entries.iter().take(PAGE).filter_map(|name| {
        let size = objects.get(name)?.0.len();
        Some(format!("<Contents><Key>{name}</Key><Size>{size}</Size><LastModified>2027-01-02T00:00:00.000Z</LastModified></Contents>"))
    }));
    xml.extend(
        entries
            .iter()
            .take(PAGE)
            .filter(|name| name.ends_with('/'))
            .map(|name| format!("<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>")),
    );
    xml.extend(
        entries
            .iter()
            .nth(PAGE - 1)
            .filter(|_| entries.len() > PAGE)
            .map(|last| format!("<NextContinuationToken>{last}</NextContinuationToken>")),
    );
    xml + "</ListBucketResult>"
}
