//! Encodes and stores change files in the background, within a budget of bytes.

use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::archive::Store;
use crate::encode::FileEncoder;
use crate::error::{Error, Result};
use crate::manifest::{DataFile, checksum};
use crate::runtime::{block_on, cores, spawn};

const CONCURRENT_PUTS: usize = 64;
/// The budget is counted in these, since a semaphore counts only to four billion.
const UNIT: usize = 1024;

#[derive(Clone)]
pub(super) struct Uploads {
    store: Store,
    budget: Arc<Semaphore>,
    budget_units: u32,
    encoders: Arc<Semaphore>,
    puts: Arc<Semaphore>,
}

pub(super) struct Upload(JoinHandle<Result<DataFile>>);

impl Upload {
    pub fn wait(self) -> Result<DataFile> {
        block_on(self.0).map_err(Error::transient)?
    }
}

impl Uploads {
    pub fn new(store: Store, budget: usize) -> Uploads {
        let budget_units = (budget / UNIT).min(u32::MAX as usize) as u32;
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        let encoders = semaphore(cores().min(4));
        Uploads {
            store,
            budget: semaphore(budget_units as usize),
            budget_units,
            encoders,
            puts: semaphore(CONCURRENT_PUTS),
        }
    }

    /// Waits until there is room for `batches`. `file` gets its size and checksum on the way.
    pub fn start(&self, mut file: DataFile, batches: Vec<RecordBatch>) -> Upload {
        let units = (file.decoded_size / UNIT as u64).clamp(1, self.budget_units.into()) as u32;
        let mut room = block_on(self.budget.clone().acquire_many_owned(units)).expect("never closed");
        let this = self.clone();
        Upload(spawn(async move {
            let encoder = this.encoders.acquire().await;
            let (bytes, sum) =
                tokio::task::spawn_blocking(|| encode(batches)).await.map_err(Error::transient)??;
            drop(encoder);
            // From here on only the encoded bytes are held.
            drop(room.split((units as usize).saturating_sub(bytes.len() / UNIT + 1)));
            (file.size, file.checksum) = (bytes.len() as u64, sum);
            let _put = this.puts.acquire().await;
            this.store.put(&file.path, bytes).await?;
            Ok(file)
        }))
    }

    pub fn wait_for_all(&self) {
        drop(block_on(self.budget.acquire_many(self.budget_units)));
    }
}

fn encode(batches: Vec<RecordBatch>) -> Result<(Bytes, String)> {
    let mut encoder = FileEncoder::default();
    batches.into_iter().try_for_each(|batch| encoder.write(&batch))?;
    let bytes = encoder.finish()?;
    let sum = checksum(&bytes);
    Ok((bytes, sum))
}
