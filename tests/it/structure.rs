//! Imports point only downwards.

use std::path::Path;

use crate::harness::files_under;

/// From the top. Modules in one layer do not import each other.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["capture", "health", "lake", "load", "maintain"],
    &["replay", "snapshot"],
    &["encode", "postgres"],
    &["archive"],
    &["manifest"],
    &["columns", "pgoutput"],
    &["model", "runtime", "scratch"],
    &["error"],
];

/// Libraries that only one module may use.
const OWNED: &[(&str, &str)] =
    &[("tokio_postgres", "postgres"), ("postgres_protocol", "postgres"), ("object_store", "archive")];

fn source_of(path: &Path) -> String {
    files_under(path).iter().map(|file| std::fs::read_to_string(file).unwrap()).collect()
}

#[test]
fn imports_point_only_downwards() {
    let layer = |module: &str| {
        LAYERS
            .iter()
            .position(|layer| layer.contains(&module))
            .unwrap_or_else(|| panic!("{module:?} is in no layer"))
    };
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let (module, source) = (path.file_stem().unwrap().to_str().unwrap(), source_of(&path));
        if ["lib", "main"].contains(&module) {
            continue;
        }
        for path in source.split("crate::").skip(1) {
            let used = path.split(|character: char| !character.is_alphanumeric()).next().unwrap();
            assert!(used == module || layer(used) > layer(module), "{module} imports {used}");
        }
        for (library, owner) in OWNED {
            assert!(module == *owner || !source.contains(library), "{module} uses {library}");
        }
    }
}
