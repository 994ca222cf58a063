//! An archive that format 1 wrote still opens, replays and takes upkeep. `tests/fixtures/format-1/README.md` says what is in it.

use std::path::Path;
use std::process::Command;

use crate::harness::*;

#[test]
fn format_1_replays_to_what_postgres_printed() {
    let (fixture, walden) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1"),
        Walden::without_settings().with("WALDEN_ARCHIVE", "archive"),
    );
    succeed(Command::new("cp").arg("-R").arg(fixture.join("archive")).arg(walden.path("archive")));
    let assert_replays = || {
        let expected = files_under(&fixture.join("expected"));
        assert_eq!(expected.len(), 9);
        for file in expected {
            let (table, point) = file.file_stem().unwrap().to_str().unwrap().split_once('@').unwrap();
            let point = point.replacen('-', ":", 1).replace('-', "/");
            assert_eq!(
                walden.export(table, &point),
                parse_csv(&std::fs::read_to_string(&file).unwrap()),
                "{file:?}"
            );
        }
        walden.ok(&["verify"]);
    };
    assert_replays();
    let changes = walden.ok(&["changes", "--allow-holes"]);
    walden.ok(&["compact", "--grace", "0"]);
    assert_replays();
    assert_eq!(walden.ok(&["changes", "--allow-holes"]), changes);

    let target = Postgres::start(&[]);
    walden.ok(&["load", "--into", &target.url()]);
    assert_eq!(target.table("things"), walden.export("things", "latest"));
}
