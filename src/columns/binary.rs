//! Reads the common types in `COPY`'s binary form, which costs the source less than printing them.
//! The result is always what the value's text would have given.

use super::builder::{ColumnBuilder, Values};
use super::types::oid;
use super::{Fit, TypeInfo, datetime, numeric};
use crate::model::{Kind, Storage, Time};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BinaryForm {
    /// The bytes are the value's text: a string type, or any other that the query prints.
    Text,
    /// The bytes are the cell itself, big-endian.
    Native,
    Jsonb,
    Uuid,
    Numeric,
    Date,
    Timestamp,
}

impl BinaryForm {
    /// None if the query has to print the column.
    pub fn of(info: &TypeInfo, storage: Storage) -> Option<BinaryForm> {
        if info.array_delimiter.is_some() {
            return None;
        }
        Some(match info.base.oid {
            oid::TEXT | oid::VARCHAR | oid::BPCHAR | oid::NAME | oid::JSON => BinaryForm::Text,
            oid::JSONB => BinaryForm::Jsonb,
            oid::UUID => BinaryForm::Uuid,
            oid::NUMERIC => BinaryForm::Numeric,
            _ if storage.kind == Kind::Text => return None,
            oid::BOOL | oid::INT2 | oid::INT4 | oid::INT8 | oid::FLOAT4 | oid::FLOAT8 | oid::BYTEA => {
                BinaryForm::Native
            }
            oid::DATE => BinaryForm::Date,
            oid::TIMESTAMP | oid::TIMESTAMPTZ => BinaryForm::Timestamp,
            _ => return None,
        })
    }
}

impl ColumnBuilder {
    /// Returns the fit, and the value's text wherever that is not exact. `printed` is working space.
    #[inline]
    pub(super) fn push_binary<'a>(
        &mut self,
        form: BinaryForm,
        bytes: &'a [u8],
        printed: &'a mut Vec<u8>,
    ) -> Option<(Fit, &'a [u8])> {
        printed.clear();
        let text = match form {
            BinaryForm::Text => bytes,
            BinaryForm::Jsonb => bytes.strip_prefix(b"\x01")?,
            BinaryForm::Native => return self.push_native(bytes),
            BinaryForm::Uuid => print_uuid(bytes, printed)?,
            BinaryForm::Numeric => {
                numeric::print_binary_numeric(bytes, printed)?;
                printed
            }
            BinaryForm::Date => match i32::from_be_bytes(bytes.try_into().ok()?) {
                i32::MAX => b"infinity".as_slice(),
                i32::MIN => b"-infinity",
                since_2000 => {
                    let days = i64::from(since_2000) + Time::POSTGRES_EPOCH.day();
                    if datetime::DAYS.contains(&days) {
                        return self.push_native(&(days as i32).to_be_bytes());
                    }
                    datetime::print(days, None, false, printed);
                    printed
                }
            },
            BinaryForm::Timestamp => match i64::from_be_bytes(bytes.try_into().ok()?) {
                i64::MAX => b"infinity".as_slice(),
                i64::MIN => b"-infinity",
                since_2000 => {
                    let micros = Time::from_postgres(since_2000).0;
                    if datetime::MICROS.contains(&micros) {
                        return self.push_native(&micros.to_be_bytes());
                    }
                    let days = Time(since_2000).day() + Time::POSTGRES_EPOCH.day();
                    let time = since_2000.rem_euclid(Time::MICROS_PER_DAY);
                    datetime::print(days, Some(time), self.cells.kind == Kind::Timestamptz, printed);
                    printed
                }
            },
        };
        Some((self.push(text)?, text))
    }

    #[inline]
    pub(super) fn push_native(&mut self, cell: &[u8]) -> Option<(Fit, &'static [u8])> {
        match &mut self.cells.values {
            Values::Boolean(values) => values.push(cell != [0]),
            Values::Int16(values) => values.push(i16::from_be_bytes(cell.try_into().ok()?)),
            Values::Int32(values) => values.push(i32::from_be_bytes(cell.try_into().ok()?)),
            Values::Int64(values) => values.push(i64::from_be_bytes(cell.try_into().ok()?)),
            // NaN has many bit patterns and one text.
            Values::Float32(values) => {
                let value = f32::from_be_bytes(cell.try_into().ok()?);
                values.push(if value.is_nan() { f32::NAN } else { value });
            }
            Values::Float64(values) => {
                let value = f64::from_be_bytes(cell.try_into().ok()?);
                values.push(if value.is_nan() { f64::NAN } else { value });
            }
            Values::Bytes { ends, bytes } => {
                bytes.extend_from_slice(cell);
                ends.push(bytes.len().try_into().ok()?);
            }
            Values::Decimal(_) => return None,
        }
        self.cells.nulls.append_non_null();
        Some((Fit::Exact, b""))
    }
}

fn print_uuid<'a>(bytes: &[u8], out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let mut hex = [0; 32];
    faster_hex::hex_encode(<&[u8; 16]>::try_from(bytes).ok()?, &mut hex).ok()?;
    for group in [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]] {
        out.extend_from_slice(group);
        out.push(b'-');
    }
    Some(&out[..36])
}
