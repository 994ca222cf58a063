//! Takes apart the frames of Postgres's wire protocol. No length in them is trusted.

use bytes::Bytes;

use super::errors::{Refusal, unexpected};
use crate::error::Result;

pub(super) const HEADER_BYTES: usize = 5;
/// Postgres cannot build a longer message.
const LONGEST_FRAME: usize = 1 << 30;

/// The length of the frame that `bytes` starts with, once all of it is there.
#[inline]
pub(super) fn whole_frame(bytes: &[u8]) -> Result<Option<usize>> {
    let Some([_, length @ ..]) = bytes.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize + 1 {
        length @ HEADER_BYTES..=LONGEST_FRAME => Ok((length <= bytes.len()).then_some(length)),
        _ => Err(unexpected("message length")),
    }
}

/// The bodies of the `COPY` data frames in what [`super::Wire::read_frames`] gave.
pub(super) fn copy_data(mut frames: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let frame = frames.split_off(..whole_frame(frames).ok()??)?;
            if frame[0] == b'd' {
                return Some(&frame[HEADER_BYTES..]);
            }
        }
    })
}

/// The fields of a row of binary `COPY`, each still led by its length. None for the trailer.
#[inline]
pub(super) fn binary_row(body: &[u8]) -> Option<&[u8]> {
    // The first row shares its frame with the header.
    let (count, fields) =
        body.strip_prefix(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0").unwrap_or(body).split_first_chunk()?;
    (i16::from_be_bytes(*count) >= 0).then_some(fields)
}

/// Takes the next of [`binary_row`]'s fields. The inner None is SQL's NULL.
#[inline]
pub(super) fn take_field<'a>(fields: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(i32::from_be_bytes(fields.split_off(..4)?.try_into().ok()?)) {
        Ok(length) => fields.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

pub(super) fn text_row(body: Bytes) -> Option<Vec<Option<String>>> {
    let (count, mut fields) = body.split_first_chunk()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (0..u16::from_be_bytes(*count)).map(|_| Some(take_field(&mut fields)?.map(text))).collect()
}

pub(super) fn refusal(body: &[u8]) -> Refusal {
    let field = |tag: &[u8]| {
        let text = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(tag))?;
        Some(String::from_utf8_lossy(text).into_owned())
    };
    Refusal {
        code: field(b"C").unwrap_or_default(),
        message: field(b"M").unwrap_or_default(),
        detail: field(b"D"),
    }
}
