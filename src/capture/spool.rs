//! Holds a transaction's messages until its commit, which alone says where it ends and so what
//! `_lsn` its rows get. A large one overflows to local disk.

use crate::error::Result;
use crate::scratch::{Extent, Scratch};

const LENGTH_BYTES: usize = size_of::<u32>();

pub(super) struct Spool {
    /// Each message is led by its length.
    recent: Vec<u8>,
    limit: usize,
    scratch: Scratch,
    spilled: Vec<Extent>,
}

impl Spool {
    pub fn new(limit: usize) -> Spool {
        Spool { recent: Vec::new(), limit, scratch: Scratch::default(), spilled: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, message: &[u8]) -> Result<()> {
        if self.recent.len() + message.len() > self.limit && !self.recent.is_empty() {
            self.spilled.push(self.scratch.append(&self.recent)?);
            self.recent.clear();
        }
        self.recent.extend_from_slice(&(message.len() as u32).to_ne_bytes());
        self.recent.extend_from_slice(message);
        Ok(())
    }

    /// Gives the messages in order, a block at a time.
    pub fn replay(&self, mut each: impl FnMut(Messages) -> Result<()>) -> Result<()> {
        let mut block = Vec::new();
        for extent in &self.spilled {
            self.scratch.read(*extent, &mut block)?;
            each(Messages(&block))?;
        }
        each(Messages(&self.recent))
    }

    pub fn clear(&mut self) {
        self.recent.clear();
        self.recent.shrink_to(2 * self.limit);
        if !self.spilled.is_empty() {
            (self.spilled, self.scratch) = Default::default();
        }
    }
}

pub(super) struct Messages<'a>(&'a [u8]);

impl<'a> Iterator for Messages<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_ne_bytes(self.0.split_off(..LENGTH_BYTES)?.try_into().ok()?);
        self.0.split_off(..length as usize)
    }
}
