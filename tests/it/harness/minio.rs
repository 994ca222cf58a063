use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;
use walden::runtime::block_on;

use super::{Process, eventually};

/// An S3 server on loopback, with one bucket: `lake`.
pub struct Minio {
    _server: Process,
    _folder: TempDir,
    address: String,
}

impl Minio {
    pub fn start() -> Minio {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join("data/lake")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let server = Command::new("minio")
            .args(["server", "--quiet", "--address", &address, "data"])
            .current_dir(&folder)
            .env("HOME", folder.path())
            .envs([("MINIO_ROOT_USER", "walden"), ("MINIO_ROOT_PASSWORD", "walden-secret")])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let server = Process(server.expect("minio; use scripts/test"));
        eventually("MinIO is ready", || {
            let mut answer = String::new();
            let _ = TcpStream::connect(&address).and_then(|mut socket| {
                socket.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
                socket.read_to_string(&mut answer)
            });
            answer.contains(" 200 ")
        });
        Minio { _server: server, _folder: folder, address }
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        let variables = [
            ("AWS_ACCESS_KEY_ID", "walden"),
            ("AWS_SECRET_ACCESS_KEY", "walden-secret"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ENDPOINT_URL", &format!("http://{}", self.address)),
        ];
        variables.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Copies the whole bucket, for readers that cannot reach it.
    pub fn download(&self, folder: &Path) {
        let configure = |builder: AmazonS3Builder, (name, value): (String, String)| {
            builder.with_config(name.to_lowercase().parse().unwrap(), value)
        };
        let bucket = self
            .variables()
            .into_iter()
            .fold(AmazonS3Builder::new(), configure)
            .with_bucket_name("lake")
            .build()
            .unwrap();
        block_on(async {
            for object in bucket.list(None).try_collect::<Vec<_>>().await.unwrap() {
                let path = folder.join(object.location.as_ref());
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, bucket.get(&object.location).await.unwrap().bytes().await.unwrap())
                    .unwrap();
            }
        });
    }
}
