//! Chooses a file's Parquet settings from its first batch.

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use hashbrown::HashSet;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;

use crate::error::Result;

const SAMPLE_ROWS: usize = 1024;

pub(super) fn writer<W: Write + Send>(sink: W, first: &RecordBatch) -> Result<ArrowWriter<W>> {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_dictionary_enabled(false)
        .set_write_batch_size(8192)
        .set_created_by(concat!("walden version ", env!("CARGO_PKG_VERSION")).into());
    for (field, array) in first.schema_ref().fields().iter().zip(first.columns()) {
        properties = tune(properties, vec![field.name().clone()], array);
    }
    // Readers go by the Parquet schema and its field ids; a second schema could only disagree.
    let options =
        ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(sink, first.schema(), options)?)
}

fn tune(
    properties: WriterPropertiesBuilder,
    path: Vec<String>,
    array: &dyn Array,
) -> WriterPropertiesBuilder {
    let below =
        |names: &[&str]| path.iter().cloned().chain(names.iter().map(|name| name.to_string())).collect();
    match array.data_type() {
        DataType::Struct(fields) => (fields.iter().zip(array.as_struct().columns()))
            .fold(properties, |properties, (field, child)| tune(properties, below(&[field.name()]), child)),
        DataType::List(element) => {
            tune(properties, below(&["list", element.name()]), array.as_list::<i32>().values())
        }
        // Statistics leave NaN out, and readers that trust them then skip rows that match.
        DataType::Float32 | DataType::Float64 => {
            properties.set_column_statistics_enabled(ColumnPath::new(path), EnabledStatistics::None)
        }
        DataType::Utf8 if repeats(array) => {
            properties.set_column_dictionary_enabled(ColumnPath::new(path), true)
        }
        _ => properties,
    }
}

/// Whether a dictionary would pay. For numbers it costs more time than zstd takes to do as well.
fn repeats(strings: &dyn Array) -> bool {
    let sample: Vec<_> = strings.as_string::<i32>().iter().take(SAMPLE_ROWS).flatten().collect();
    sample.len() >= 32 && sample.iter().collect::<HashSet<_>>().len() * 4 <= sample.len()
}
