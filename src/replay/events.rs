//! What happened to each key, gathered by key. Keys are known only by a 128-bit hash, so an event
//! is 24 bytes however large its key. Events are split by hash into parts that fit the processor's
//! cache, and overflow to local disk.

use std::ops::{Range, RangeInclusive};

use crate::error::Result;
use crate::scratch::{Extent, Scratch};

const EVENTS_IN_A_PART: u64 = 16_384;
const MOST_PARTS_FOR_THE_CACHE: u64 = 1024;

/// In the order in which they apply to one row: an update takes its old key before it puts its new one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Action {
    Take,
    /// Take and put, of the same key.
    Replace,
    Put,
    /// Carries a removal that is not settled yet from one range of rows to the next.
    Removed,
}

/// Sorts by key, then by row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Event([u64; 3]);

impl Event {
    pub fn new(key: u128, row: u64, action: Action) -> Event {
        Event([(key >> 64) as u64, key as u64, row << 2 | action as u64])
    }

    /// Another event of the same key.
    pub fn with(self, row: u64, action: Action) -> Event {
        Event([self.0[0], self.0[1], row << 2 | action as u64])
    }

    pub fn same_key(&self, other: &Event) -> bool {
        (self.0[0], self.0[1]) == (other.0[0], other.0[1])
    }

    pub fn row(self) -> u64 {
        self.0[2] >> 2
    }

    pub fn action(self) -> Action {
        [Action::Take, Action::Replace, Action::Put, Action::Removed][(self.0[2] & 3) as usize]
    }
}

/// One thread's events.
pub(super) struct Events<'a> {
    parts: Vec<Vec<Event>>,
    held: usize,
    most_held: usize,
    /// With the rows that each covers.
    spilled: Vec<Vec<(Extent, RangeInclusive<u64>)>>,
    scratch: &'a Scratch,
}

/// How many parts `expected` events need, if one part may take `memory` bytes.
pub(super) fn part_count(expected: u64, memory: usize) -> usize {
    let to_fit = 2 * expected * size_of::<Event>() as u64 / memory as u64;
    (expected / EVENTS_IN_A_PART).min(MOST_PARTS_FOR_THE_CACHE).max(to_fit).next_power_of_two() as usize
}

impl<'a> Events<'a> {
    pub fn new(parts: usize, memory: usize, scratch: &'a Scratch) -> Self {
        let most_held = memory / size_of::<Event>();
        Self { parts: vec![Vec::new(); parts], held: 0, most_held, spilled: vec![Vec::new(); parts], scratch }
    }

    #[inline]
    pub fn push(&mut self, event: Event) -> Result<()> {
        let part = event.0[1] as usize & (self.parts.len() - 1);
        self.parts[part].push(event);
        self.held += 1;
        if self.held < self.most_held { Ok(()) } else { self.spill() }
    }

    fn spill(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        for (part, spilled) in
            self.parts.iter_mut().zip(&mut self.spilled).filter(|(part, _)| !part.is_empty())
        {
            bytes.clear();
            // A thread takes its files in order.
            let rows = part[0].row()..=part[part.len() - 1].row();
            part.drain(..)
                .for_each(|event| bytes.extend_from_slice(event.0.map(u64::to_ne_bytes).as_flattened()));
            spilled.push((self.scratch.append(&bytes)?, rows));
        }
        self.held = 0;
        Ok(())
    }

    /// Splits the rows so that each range has about as many of a part's events as fit in memory.
    /// It takes more than one only for a key that changed millions of times.
    pub fn row_ranges(all: &[Events], part: usize) -> Vec<Range<u64>> {
        let mut spilled: Vec<_> = all.iter().flat_map(|events| &events.spilled[part]).collect();
        spilled.sort_by_key(|(_, rows)| *rows.end());
        let (mut edges, mut held) = (vec![0], 0);
        for (extent, rows) in spilled {
            held += extent.length() / size_of::<Event>();
            if all.iter().any(|events| held > events.most_held) {
                edges.push(rows.end() + 1);
                held = 0;
            }
        }
        edges.iter().zip(edges[1..].iter().chain([&u64::MAX])).map(|(start, end)| *start..*end).collect()
    }

    /// Adds all threads' events of one part within `rows` to `sorted`.
    pub fn gather(all: &[Events], part: usize, rows: &Range<u64>, sorted: &mut Vec<Event>) -> Result<()> {
        let mut bytes = Vec::new();
        for events in all {
            for (extent, _) in events.spilled[part]
                .iter()
                .filter(|(_, own)| *own.start() < rows.end && rows.start <= *own.end())
            {
                events.scratch.read(*extent, &mut bytes)?;
                let words = bytes.as_chunks::<8>().0.as_chunks::<3>().0;
                sorted.extend(
                    words
                        .iter()
                        .map(|words| Event(words.map(u64::from_ne_bytes)))
                        .filter(|event| rows.contains(&event.row())),
                );
            }
            sorted.extend(events.parts[part].iter().filter(|event| rows.contains(&event.row())));
        }
        sorted.sort_unstable();
        Ok(())
    }
}
