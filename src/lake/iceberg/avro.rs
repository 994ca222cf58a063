//! Iceberg's manifests and manifest lists. walden only writes them; what it needs again is in its ledger.

use apache_avro::types::Value as Avro;
use apache_avro::{Schema, Writer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::metadata::{DAY_FIELD, DAY_FIELD_ID, Metadata};
use crate::error::{Error, Result};
use crate::manifest::DataFile;

/// The commit that added something.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub snapshot: i64,
    pub sequence: i64,
}

pub(super) struct Entry<'a> {
    pub file: &'a DataFile,
    pub origin: Origin,
    /// For position deletes: the path of the data file that they are in.
    pub applies_to: Option<&'a str>,
}

/// A manifest, as its list describes it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Listed {
    pub path: String,
    length: usize,
    deletes: bool,
    pub day: Option<i32>,
    origin: Origin,
    least_sequence: i64,
    /// The files and rows that it adds, and those that were there before.
    added: (usize, u64),
    existing: (usize, u64),
}

impl Listed {
    pub fn rows(&self) -> u64 {
        self.added.1 + self.existing.1
    }
}

fn record(name: &str, fields: &[(&str, i32, Value)]) -> Value {
    let field = |(name, id, kind): &(&str, i32, Value)| match kind.is_array() {
        true => json!({"name": name, "field-id": id, "type": kind, "default": null}),
        false => json!({"name": name, "field-id": id, "type": kind}),
    };
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields.iter().map(field))})
}

fn encode(
    schema: &Value,
    properties: &[(&str, String)],
    records: impl Iterator<Item = Value>,
) -> Result<Vec<u8>> {
    let write = || {
        let schema = Schema::parse(schema.clone())?;
        // Some readers take a file that names no codec for one in their own default.
        let mut writer =
            Writer::with_codec(&schema, Vec::new(), apache_avro::Codec::Deflate(Default::default()))?;
        for (name, value) in properties.iter().chain(&[("format-version", "2".into())]) {
            writer.add_user_metadata(name.to_string(), value)?;
        }
        for record in records {
            writer.append_value(Avro::try_from(record)?.resolve(&schema)?)?;
        }
        writer.into_inner()
    };
    write().map_err(|error| Error::needs_person(format_args!("cannot encode an Iceberg manifest: {error}")))
}

/// `entries` are all data or all deletes, and all of one `day` if the table is partitioned.
pub(super) fn manifest(
    metadata: &Metadata,
    (path, now): (String, Origin),
    (entries, day): (&[Entry], Option<i32>),
    url_of: impl Fn(&str) -> String,
) -> Result<(Listed, Vec<u8>)> {
    let (long, optional) = (|| json!("long"), |kind: Value| json!(["null", kind]));
    let partition = Vec::from_iter(
        day.map(|_| (DAY_FIELD, DAY_FIELD_ID, optional(json!({"type": "int", "logicalType": "date"})))),
    );
    let data_file = record(
        "r2",
        &[
            ("content", 134, json!("int")),
            ("file_path", 100, json!("string")),
            ("file_format", 101, json!("string")),
            ("partition", 102, record("r102", &partition)),
            ("record_count", 103, long()),
            ("file_size_in_bytes", 104, long()),
            ("referenced_data_file", 143, optional(json!("string"))),
        ],
    );
    let schema = record(
        "manifest_entry",
        &[
            ("status", 0, json!("int")),
            ("snapshot_id", 1, optional(long())),
            ("sequence_number", 3, optional(long())),
            ("file_sequence_number", 4, optional(long())),
            ("data_file", 2, data_file),
        ],
    );
    let deletes = entries.iter().any(|entry| entry.applies_to.is_some());
    let records = entries.iter().map(|Entry { file, origin, applies_to }| {
        json!({
            "status": i32::from(*origin == now),
            "snapshot_id": origin.snapshot,
            "sequence_number": origin.sequence,
            "file_sequence_number": origin.sequence,
            "data_file": {
                "content": i32::from(deletes),
                "file_path": url_of(&file.path),
                "file_format": "PARQUET",
                "partition": day.map_or(json!({}), |day| json!({DAY_FIELD: day})),
                "record_count": file.rows,
                "file_size_in_bytes": file.size,
                "referenced_data_file": applies_to.map(&url_of),
            },
        })
    });
    let properties = [
        ("schema", json!(metadata.schema()).to_string()),
        ("schema-id", metadata.current_schema_id.to_string()),
        ("partition-spec", metadata.partition_fields().to_string()),
        ("partition-spec-id", "0".into()),
        ("content", if deletes { "deletes" } else { "data" }.into()),
    ];
    let bytes = encode(&schema, &properties, records)?;
    let count = |added: bool| {
        entries
            .iter()
            .filter(|it| (it.origin == now) == added)
            .fold((0, 0), |(files, rows), it| (files + 1, rows + it.file.rows))
    };
    let least_sequence = entries.iter().map(|entry| entry.origin.sequence).min().unwrap_or(now.sequence);
    Ok((
        Listed {
            path,
            length: bytes.len(),
            deletes,
            day,
            origin: now,
            least_sequence,
            added: count(true),
            existing: count(false),
        },
        bytes,
    ))
}

pub(super) fn manifest_list(
    manifests: &[Listed],
    now: Origin,
    url_of: impl Fn(&str) -> String,
) -> Result<Vec<u8>> {
    let (int, long, bound) = (|| json!("int"), || json!("long"), || json!(["null", "bytes"]));
    let summary = record(
        "r508",
        &[
            ("contains_null", 509, json!("boolean")),
            ("lower_bound", 510, bound()),
            ("upper_bound", 511, bound()),
        ],
    );
    let schema = record(
        "manifest_file",
        &[
            ("manifest_path", 500, json!("string")),
            ("manifest_length", 501, long()),
            ("partition_spec_id", 502, int()),
            ("content", 517, int()),
            ("sequence_number", 515, long()),
            ("min_sequence_number", 516, long()),
            ("added_snapshot_id", 503, long()),
            ("added_files_count", 504, int()),
            ("existing_files_count", 505, int()),
            ("deleted_files_count", 506, int()),
            ("added_rows_count", 512, long()),
            ("existing_rows_count", 513, long()),
            ("deleted_rows_count", 514, long()),
            ("partitions", 507, json!(["null", {"type": "array", "element-id": 508, "items": summary}])),
        ],
    );
    let records = manifests.iter().map(|manifest| {
        let day = manifest
            .day
            .map(i32::to_le_bytes)
            .map(|day| json!({"contains_null": false, "lower_bound": day, "upper_bound": day}));
        json!({
            "manifest_path": url_of(&manifest.path),
            "manifest_length": manifest.length,
            "partition_spec_id": 0,
            "content": i32::from(manifest.deletes),
            "sequence_number": manifest.origin.sequence,
            "min_sequence_number": manifest.least_sequence,
            "added_snapshot_id": manifest.origin.snapshot,
            "added_files_count": manifest.added.0,
            "existing_files_count": manifest.existing.0,
            "deleted_files_count": 0,
            "added_rows_count": manifest.added.1,
            "existing_rows_count": manifest.existing.1,
            "deleted_rows_count": 0,
            "partitions": Vec::from_iter(day),
        })
    });
    encode(
        &schema,
        &[("snapshot-id", now.snapshot.to_string()), ("sequence-number", now.sequence.to_string())],
        records,
    )
}
