//! Checkpoints: the folded log, stored now and then so that opening an archive costs the same at
//! any age. File lists go into segments by table, which a reader fetches only as it needs them.

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::log::missing;
use super::store::CONCURRENCY;
use super::{Archive, Store};
use crate::error::Result;
use crate::manifest::{self, FileList, Format, Segment, SegmentRef, State, TableId, paths};
use crate::runtime::block_on;

const MANIFESTS_BETWEEN_CHECKPOINTS: u64 = 32;
const LARGEST_MERGED_SEGMENT: usize = 8192;

#[derive(Serialize, Deserialize)]
struct Hint {
    format: Format,
    number: u64,
}

/// None if there is none, in which case the log alone says everything.
pub(super) async fn newest(store: &Store) -> Result<Option<State>> {
    let Some(hint) = store.document::<Hint>(paths::CHECKPOINT_HINT).await? else { return Ok(None) };
    store.document(&paths::checkpoint(hint.number)).await
}

pub(super) async fn segment(store: &Store, reference: &SegmentRef) -> Result<Segment> {
    store.document(&reference.path).await?.ok_or_else(|| missing(store, &reference.path))
}

impl Store {
    /// Any of walden's JSON documents.
    pub async fn document<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        self.get(path).await?.map(|bytes| manifest::parse(&self.url_of(path), &bytes)).transpose()
    }
}

impl Archive {
    pub(super) fn checkpoint_if_due(&mut self) -> Result<()> {
        let (store, number) = (&self.store, self.state.number);
        if number - self.checkpointed < MANIFESTS_BETWEEN_CHECKPOINTS {
            return Ok(());
        }
        let lists =
            stream::iter(&self.state.files).map(|(table, list)| store_recent(store, *table, list, number));
        self.state.files = block_on(lists.buffered(CONCURRENCY).try_collect())?;
        let hint = Hint { format: Format::CURRENT, number };
        block_on(store.put(&paths::checkpoint(number), manifest::to_json(&self.state).into()))?;
        block_on(store.put(paths::CHECKPOINT_HINT, manifest::to_json(&hint).into()))?;
        self.checkpointed = number;
        Ok(())
    }
}

/// Merges as a binary counter carries, so that a table has few segments and each entry is
/// rewritten few times.
async fn store_recent(
    store: &Store,
    table: TableId,
    list: &FileList,
    number: u64,
) -> Result<(TableId, FileList)> {
    let (mut segments, mut merged) = (list.segments.clone(), list.recent.clone());
    while let Some(previous) = segments.pop_if(|last| {
        last.entries <= merged.entries() && last.entries + merged.entries() <= LARGEST_MERGED_SEGMENT
    }) {
        let later = std::mem::replace(&mut merged, segment(store, &previous).await?);
        merged.append(later);
    }
    if let Some(reference) = merged.reference(paths::segment(table, number)) {
        store.put(&reference.path, manifest::to_json(&merged).into()).await?;
        segments.push(reference);
    }
    Ok((table, FileList { segments, recent: Segment::default() }))
}
