//! Points, ranges, and the commands that list what lies between two.

use serde_json::Value;

use crate::harness::*;

/// Five transactions of two rows, in two manifests. Returns the LSN and the time after each.
fn five_transactions() -> (Postgres, Walden, Vec<(String, String)>) {
    let (postgres, walden) = archived(
        "create table a (id int primary key); create table b (id int primary key)",
        &["--exclude", "walden.messages"],
    );
    let mut points = Vec::new();
    for id in 1..=5 {
        postgres.run(&format!("insert into a values ({id}); insert into b values ({id})"));
        points.push((
            postgres.now(),
            postgres.value("select clock_timestamp() at time zone 'Asia/Tokyo' || '+09'"),
        ));
        if id == 3 || id == 5 {
            walden.once(&[]);
        }
    }
    (postgres, walden, points)
}

fn seqs(changes: &[Value]) -> Vec<i64> {
    changes.iter().map(|change| change["_seq"].as_i64().unwrap()).collect()
}

#[test]
fn every_kind_of_point_cuts_at_the_same_place() {
    let (_postgres, walden, points) = five_transactions();
    for (done, (lsn, time)) in (1..).zip(&points) {
        for point in [lsn, &format!("1:{lsn}"), time, &format!("seq:{}", 2 * done)] {
            assert_eq!(seqs(&walden.changes(&["--to", point])), Vec::from_iter(1..=2 * done), "{point}");
            assert_eq!(
                seqs(&walden.changes(&["--from", point])),
                Vec::from_iter(2 * done + 1..=10),
                "{point}"
            );
            assert_eq!(walden.export("b", point).len() as i64, 1 + done, "{point}");
        }
    }
    assert_eq!(seqs(&walden.changes(&["--from", "seq:3", "--to", "seq:7", "--table", "b"])), [4, 6]);
    // State is only ever at the end of a transaction.
    assert_eq!(walden.export("b", "seq:3").len(), 3);
}

#[test]
fn files_and_their_filter_give_exactly_the_range() {
    let (_postgres, walden, points) = five_transactions();
    let range = ["--from", &points[0].0, "--to", &points[3].1];
    let listing = walden.json(&[&["files"], &range[..]].concat());
    let urls: Vec<_> =
        listing["files"].as_array().unwrap().iter().map(|file| file["url"].as_str().unwrap()).collect();
    assert_eq!(walden.ok(&[&["files"], &range[..]].concat()).lines().collect::<Vec<_>>(), urls);
    let query = format!(
        "select _seq from read_parquet(['{}']) where {} order by 1",
        urls.join("', '"),
        listing["filter"].as_str().unwrap()
    );
    assert_eq!(seqs(&duckdb(&query)), [3, 4, 5, 6, 7, 8]);
    assert_eq!(walden.ok(&["files", "--table", "a", "--from", "seq:6"]).lines().count(), 1);
    assert_eq!(walden.ok(&["files", "--from", "latest"]), "");
}

#[test]
fn the_log_lists_the_manifests_of_a_range() {
    let (_postgres, walden, points) = five_transactions();
    let all = walden.ok(&["log"]);
    // The marks between them are transactions too.
    assert!(all.contains("6 changes in 6 transactions, to seq:6"), "{all}");
    assert_eq!(all.lines().count(), walden.files_under("_walden/log").len());
    let holding = walden.json_lines(&["log", "--json", "--from", &points[3].0, "--to", "seq:9"]);
    assert_eq!(
        (&holding[0]["before"]["last_seq"], &holding[0]["after"]["last_seq"], holding.len()),
        (&6.into(), &10.into(), 1)
    );
}

#[test]
fn a_bad_point_or_table_gets_the_valid_range_or_the_nearest_name() {
    let (postgres, walden, points) = five_transactions();
    let end = walden.end().to_string();
    let export = |at: &str, table: &str, phrases: &[&str]| {
        walden.fails(2, &["export", "--table", table, "--at", at, "--output", "x.csv"], phrases)
    };
    export("2020-01-01", "a", &["before the start of the archive, which reaches from 20"]);
    export("2999-01-01", "a", &["past the end of the archive, which reaches from 20"]);
    export("0/10", "a", &["before the start", &end]);
    export("2:0/10", "a", &["past the end", &end]);
    export("seq:11", "a", &["from seq:0 to seq:10"]);
    export("01/02/2027", "a", &["either way round"]);
    export("lastest", "a", &["expected latest"]);
    export("latest", "pubic.b", &["no table pubic.b", "did you mean public.b?"]);
    export("latest", "*", &["one file holds one table"]);
    walden.fails(2, &["changes", "--from", "seq:4", "--to", "seq:2"], &["later than --to"]);
    assert_eq!(walden.changes(&["--from", "2020-01-01", "--allow-holes"]).len(), 10);

    postgres.run("alter table a rename to c");
    walden.once(&[]);
    export("latest", "a", &["is now public.c"]);
    export(&points[0].0, "c", &["it is captured from"]);
    assert!(!walden.path("x.csv").exists());
}
