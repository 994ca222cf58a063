//! The formats that replayed rows are written in.

mod change_parquet;
mod debezium;
mod jsonl;
mod table;

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub use change_parquet::write_change_parquet;
pub use debezium::write_debezium;
pub use jsonl::write_jsonl;
pub use table::{TableFormat, write_history, write_table};

use crate::error::{Error, Failure, Result};

/// The path that means stdout.
pub const STDOUT: &str = "-";

/// Makes a file that appears only once it is whole.
pub fn create<T>(path: &Path, write: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>) -> Result<T> {
    if path == Path::new(STDOUT) {
        return write(&mut std::io::stdout());
    }
    if path.to_string_lossy().contains("://") {
        return Err(Error::settings(
            "--output is a local path; write there, and copy the result to the bucket",
        ));
    }
    let failed =
        |error: std::io::Error| Error::from(error).during(format_args!("cannot write {}", path.display()));
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    std::fs::create_dir_all(folder).map_err(failed)?;
    let unfinished = tempfile::Builder::new()
        .prefix(".walden-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder);
    let mut unfinished = unfinished.map_err(failed)?;
    let written = write(unfinished.as_file_mut())?;
    unfinished.persist(path).map_err(|error| failed(error.error))?;
    Ok(written)
}

/// A reader that has had enough, as `head` has, is no failure.
pub fn write_all(out: &mut (impl Write + ?Sized), bytes: &[u8]) -> Result<()> {
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        std::io::ErrorKind::BrokenPipe => Error::new(Failure::OutputClosed, error),
        _ => Error::from(error).during("cannot write the output"),
    })
}
