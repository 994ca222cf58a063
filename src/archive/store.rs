//! A folder or a bucket, behind paths that start at the archive's root. Knows nothing of the format.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3ConfigKey;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt, PutMode};
use tempfile::TempDir;

use super::aws;
use super::content::{Content, LARGEST_IN_MEMORY};
use crate::error::{Error, Result, causes};
use crate::manifest::paths;
use crate::model::Time;
use crate::runtime::block_on;
use crate::scratch::Scratch;

/// How many requests one operation has under way at once.
pub(super) const CONCURRENCY: usize = 32;
/// A file goes up in one request, since multipart uploads leave parts behind after a crash.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Store {
    /// A URL or an absolute path, without a trailing slash.
    location: Arc<str>,
    objects: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    underlay: Option<Arc<Underlay>>,
}

/// The real archive beneath a trial one, as of one manifest.
struct Underlay {
    store: Store,
    last_manifest: String,
    _scratch: TempDir,
}

impl Store {
    /// Touches nothing: a missing folder is made by the first write.
    pub fn open(location: &str) -> Result<Store> {
        let location = location.trim();
        if location.contains("password=") {
            return Err(Error::settings(
                "--archive looks like a connection string; that belongs in --source",
            ));
        }
        // No shell expands this in a variable or a settings file.
        if let Some((below, home)) = location.strip_prefix("~/").zip(std::env::home_dir()) {
            return Self::in_folder(&home.join(below));
        }
        let Some((scheme, rest)) = location.split_once("://") else {
            return Self::in_folder(location.as_ref());
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains(['@', ':']) {
            return Err(Error::settings(
                "the archive's URL holds only a bucket and a prefix; give credentials and endpoints in the \
                 AWS_* or GOOGLE_* variables",
            ));
        }
        let unusable =
            |cause: &dyn fmt::Display| Error::settings(format_args!("cannot use {location}: {cause}"));
        // Files are deleted singly, and not every compatible store has the bulk form.
        let timeout = format!("{}s", REQUEST_TIMEOUT.as_secs());
        let (scheme, objects): (_, object_store::Result<Box<dyn ObjectStore>>) = match &*scheme
            .to_ascii_lowercase()
        {
            "file" => {
                let path = url::Url::parse(location).ok().and_then(|url| url.to_file_path().ok());
                return Self::in_folder(
                    &path.ok_or_else(|| unusable(&"write file:///absolute/path, or just the path"))?,
                );
            }
            _ if bucket.is_empty() => return Err(unusable(&"the bucket's name is missing")),
            "s3" | "s3a" => {
                let builder = aws::builder().with_bucket_name(bucket).with_disable_bulk_delete(true);
                let builder =
                    builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout);
                ("s3", builder.build().map(|store| Box::new(store) as _))
            }
            "gs" | "gcs" => {
                let builder = GoogleCloudStorageBuilder::from_env()
                    .with_bucket_name(bucket)
                    .with_disable_bulk_delete(true);
                let builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::Timeout), timeout);
                ("gs", builder.build().map(|store| Box::new(store) as _))
            }
            // Not echoed: a swapped --source would show its password.
            _ => {
                return Err(Error::settings(
                    "an archive is s3://bucket/prefix, gs://bucket/prefix or a folder's path",
                ));
            }
        };
        let prefix = Path::parse(prefix).map_err(|error| unusable(&error))?;
        let location = format!("{scheme}://{bucket}/{prefix}").trim_end_matches('/').into();
        let objects = Arc::new(PrefixStore::new(objects.map_err(|error| unusable(&error))?, prefix));
        Ok(Store { location, objects, folder: None, underlay: None })
    }

    /// Any implementation of a store, such as one that injects faults.
    pub fn over(objects: Arc<dyn ObjectStore>) -> Store {
        Store { location: objects.to_string().into(), objects, folder: None, underlay: None }
    }

    fn in_folder(folder: &std::path::Path) -> Result<Store> {
        let unusable = |cause: &dyn fmt::Display| {
            Error::settings(format_args!(
                "cannot use {:?} as the archive's folder: {cause}",
                folder.display()
            ))
        };
        let absolute = std::path::absolute(folder).map_err(|error| unusable(&error))?;
        // Only what exists can be resolved, and the store's paths may not hold "..".
        let existing = absolute.ancestors().find(|path| path.exists()).unwrap_or(&absolute);
        let mut resolved = existing.canonicalize().map_err(|error| unusable(&error))?;
        if !resolved.is_dir() {
            return Err(unusable(&format_args!("{} is a file", resolved.display())));
        }
        resolved.extend(absolute.strip_prefix(existing));
        let resolved: PathBuf = resolved.components().collect();
        let prefix = Path::from_absolute_path(&resolved).map_err(|error| unusable(&error))?;
        let objects = Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix));
        Ok(Store {
            location: resolved.to_string_lossy().into(),
            objects,
            folder: Some(resolved),
            underlay: None,
        })
    }

    /// A store that reads as this one did at manifest `number`, and whose writes vanish with it.
    pub(super) fn trial(&self, number: u64) -> Result<Store> {
        let scratch = tempfile::tempdir()?;
        let upper = Self::in_folder(scratch.path())?;
        let underlay =
            Underlay { store: self.clone(), last_manifest: paths::manifest(number), _scratch: scratch };
        Ok(Store { location: self.location.clone(), underlay: Some(Arc::new(underlay)), ..upper })
    }

    /// A path as other programs would name it.
    pub fn url_of(&self, path: &str) -> String {
        format!("{}/{path}", self.location)
    }

    /// Whether reading a file twice costs next to nothing.
    pub fn is_local(&self) -> bool {
        self.underlay.as_ref().map_or(self.folder.is_some(), |underlay| underlay.store.is_local())
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let Some(found) = self.find(path).await? else { return Ok(None) };
        found.bytes().await.map(Some).map_err(|error| self.failed("read", path, &error))
    }

    pub(super) async fn get_content(&self, path: &str) -> Result<Option<Content>> {
        let failed = |error| self.failed("read", path, &error);
        let Some(found) = self.find(path).await? else { return Ok(None) };
        if found.meta.size <= LARGEST_IN_MEMORY {
            return Ok(Some(Content::InMemory(found.bytes().await.map_err(failed)?)));
        }
        let disk = match found.payload {
            GetResultPayload::File(file, _) => Scratch::over(file, found.meta.size),
            GetResultPayload::Stream(mut blocks) => {
                let disk = Scratch::default();
                while let Some(block) = blocks.try_next().await.map_err(failed)? {
                    disk.append(&block)?;
                }
                disk
            }
        };
        let extent = disk.whole();
        Ok(Some(Content::OnDisk(disk.into(), extent)))
    }

    async fn find(&self, path: &str) -> Result<Option<GetResult>> {
        match (self.find_own(path).await?, &self.underlay) {
            (None, Some(real)) if !path.starts_with(paths::LOG) || *path <= *real.last_manifest => {
                real.store.find_own(path).await
            }
            (found, _) => Ok(found),
        }
    }

    async fn find_own(&self, path: &str) -> Result<Option<GetResult>> {
        match self.objects.get(&parse(path)?).await {
            Err(error) if is_missing_object(&error) => Ok(None),
            found => found.map(Some).map_err(|error| self.failed("read", path, &error)),
        }
    }

    pub async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.objects
            .put(&parse(path)?, bytes.into())
            .await
            .map(drop)
            .map_err(|error| self.failed("write", path, &error))
    }

    /// False means only that this call cannot be known to have made the object: a retry may have
    /// met its own first attempt, and S3 also says "exists" to the loser of a race that nobody won.
    pub async fn put_if_absent(&self, path: &str, bytes: Bytes) -> Result<bool> {
        match self.objects.put_opts(&parse(path)?, bytes.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(self.failed("write", path, &error)),
        }
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        if let Some(folder) = &self.folder {
            // The local store refuses to name its own unfinished files.
            return match tokio::fs::remove_file(folder.join(path)).await {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    Err(Error::from(error).during(path))
                }
                _ => Ok(()),
            };
        }
        match self.objects.delete(&parse(path)?).await {
            Err(error) if !is_missing_object(&error) => Err(self.failed("delete", path, &error)),
            _ => Ok(()),
        }
    }

    pub fn delete_all(&self, paths: Vec<String>) -> Result<()> {
        block_on(
            stream::iter(&paths).map(Ok).try_for_each_concurrent(CONCURRENCY, |path| self.delete(path)),
        )?;
        // Only a local store has folders of its own, and one that is not empty stays.
        let folders = BTreeSet::from_iter(
            paths.iter().filter_map(|path| Some(self.folder.as_ref()?.join(path.rsplit_once('/')?.0))),
        );
        folders.iter().filter(|folder| is_spent(folder)).for_each(|folder| drop(std::fs::remove_dir(folder)));
        Ok(())
    }

    pub(super) fn is_trial(&self) -> bool {
        self.underlay.is_some()
    }

    /// The folder, and those above it, that a first write would make.
    pub(super) fn missing_folders(&self, folder: &str) -> Vec<PathBuf> {
        let folder = self.folder.as_ref().map(|root| root.join(folder));
        folder
            .iter()
            .flat_map(|folder| folder.ancestors())
            .take_while(|it| !it.exists())
            .map(Into::into)
            .collect()
    }

    /// The folders directly inside `folder`.
    pub async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let listing = self.objects.list_with_delimiter(Some(&parse(folder)?)).await;
        let listing = listing.map_err(|error| self.failed("list", folder, &error))?;
        Ok(listing.common_prefixes.into_iter().map(String::from).collect())
    }

    /// The files under `folder` whose paths from there sort after `after`, in no order. In a local
    /// folder they include the unfinished ones that a crash leaves.
    pub async fn list(&self, folder: &str, after: &str) -> Result<Vec<String>> {
        if let Some(root) = &self.folder {
            let mut found = Vec::new();
            return match walk(root, folder, after, &mut found) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    Err(Error::from(error).during(folder))
                }
                _ => Ok(found),
            };
        }
        let listing =
            self.objects.list_with_offset(Some(&parse(folder)?), &parse(&format!("{folder}/{after}"))?);
        let paths = listing.map_ok(|object| object.location.into()).try_collect().await;
        paths.map_err(|error| self.failed("list", folder, &error))
    }

    fn failed(&self, action: &str, path: &str, error: &object_store::Error) -> Error {
        use object_store::Error::*;
        let (what, cause) = (format!("cannot {action} {}", self.url_of(path)), causes(error));
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| cause.contains(phrase));
        let remedy = match error {
            // The next request gets new ones.
            _ if says(&["ExpiredToken", "TokenRefreshRequired"]) => {
                return Error::transient(format_args!("{what}: the credentials have expired"));
            }
            _ if says(&["NoSuchBucket", "InvalidBucketName"]) => {
                "no such bucket; create it, or correct --archive"
            }
            _ if says(&[aws::NO_CREDENTIALS]) => {
                "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            }
            _ if says(&["KMS.NotFound", "KMS.Disabled", "kms:KeyNotFound"]) => {
                "the KMS key is not usable; check AWS_SSE_KMS_KEY_ID"
            }
            _ if says(&["URL scheme is not allowed"]) => {
                "the endpoint is plain HTTP; set AWS_ALLOW_HTTP=true to use it"
            }
            _ if says(&["redirect without LOCATION"]) => "the bucket is in another region; set AWS_REGION",
            _ if says(&["Permission denied", "Read-only file system", "Not a directory"]) => {
                "the folder is not usable by this user; change its permissions, or choose another"
            }
            PermissionDenied { .. } | Unauthenticated { .. } => {
                "access is denied; check the credentials, and that they may get, put, list and delete there"
            }
            NotImplemented { .. } | NotSupported { .. } => {
                "the store has no conditional writes, which walden needs"
            }
            _ => return Error::transient(format_args!("{what}: {cause}")),
        };
        Error::settings(format_args!("{what}: {remedy}"))
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.location)
    }
}

fn parse(path: &str) -> Result<Path> {
    Path::parse(path)
        .map_err(|error| Error::needs_person(format_args!("the log names an impossible file: {error}")))
}

/// S3 answers 404 for a missing bucket too.
fn is_missing_object(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) && !causes(error).contains("NoSuchBucket")
}

/// Whether no writer will come back to a folder, which could fail if it were removed just then.
fn is_spent(folder: &std::path::Path) -> bool {
    let yesterday = paths::date_folder(Time(Time::now().0 - Time::MICROS_PER_DAY));
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    (name.starts_with("cdc_date=") && *name < *yesterday)
        || name.split('-').all(|part| part.parse::<u64>().is_ok()) && name.contains('-')
}

fn walk(root: &std::path::Path, folder: &str, after: &str, found: &mut Vec<String>) -> std::io::Result<()> {
    for entry in std::fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        match format!("{folder}/{name}") {
            _ if *name < *after => {}
            path if entry.file_type()?.is_dir() => walk(root, &path, "", found)?,
            path => found.push(path),
        }
    }
    Ok(())
}
