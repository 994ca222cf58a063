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
/// Starting zstd for a column takes longer than storing this much as it is.
const LEAST_WORTH_COMPRESSING: usize = 1024;

/// `whole` says that the first batch is the only one.
pub(super) fn writer<W: Write + Send>(sink: W, first: &RecordBatch, whole: bool) -> Result<ArrowWriter<W>> {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_dictionary_enabled(false)
        .set_write_batch_size(8192)
        .set_created_by(concat!("walden version ", env!("CARGO_PKG_VERSION")).into());
    for (field, array) in first.schema_ref().fields().iter().zip(first.columns()) {
        properties = tune(properties, vec![field.name().clone()], array, whole);
    }
    // Readers go by the Parquet schema and its field ids; a second schema could only disagree.
    let options =
        ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(sink, first.schema(), options)?)
}

fn tune(
    mut properties: WriterPropertiesBuilder,
    path: Vec<String>,
    array: &dyn Array,
    whole: bool,
) -> WriterPropertiesBuilder {
    let below =
        |names: &[&str]| path.iter().cloned().chain(names.iter().map(|name| name.to_string())).collect();
    let values = array.len() - array.null_count();
    let bytes = match array.data_type() {
        DataType::Struct(fields) => {
            let children = fields.iter().zip(array.as_struct().columns());
            return children.fold(properties, |properties, (field, child)| {
                tune(properties, below(&[field.name()]), child, whole)
            });
        }
        DataType::List(element) => {
            return tune(
                properties,
                below(&["list", element.name()]),
                array.as_list::<i32>().values(),
                whole,
            );
        }
        DataType::Map(entry, _) => {
            return tune(properties, below(&[entry.name()]), array.as_map().entries(), whole);
        }
        DataType::Utf8 if repeats(array) => {
            properties = properties.set_column_dictionary_enabled(ColumnPath::new(path.clone()), true);
            values
        }
        DataType::Utf8 | DataType::Binary => array.get_buffer_memory_size() * values / array.len().max(1),
        other => values * other.primitive_width().unwrap_or(1),
    };
    let path = ColumnPath::new(path);
    // Statistics leave NaN out, and readers that trust them then skip rows that match.
    if array.data_type().is_floating() {
        properties = properties.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
    }
    match whole && bytes < LEAST_WORTH_COMPRESSING {
        true => properties.set_column_compression(path, Compression::UNCOMPRESSED),
        false => properties,
    }
}

/// Whether a dictionary would pay. For numbers it costs more time than zstd takes to do as well.
fn repeats(strings: &dyn Array) -> bool {
    let sample: Vec<_> = strings.as_string::<i32>().iter().take(SAMPLE_ROWS).flatten().collect();
    sample.len() >= 32 && sample.iter().collect::<HashSet<_>>().len() * 4 <= sample.len()
}
