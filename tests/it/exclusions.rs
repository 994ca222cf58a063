//! What is excluded stays out of the archive, whatever becomes of it.

use serde_json::json;

use crate::harness::*;

const SECRET: &str = "hunter2";
const PARTITIONED: &str = "
    create table t (id int primary key, secret text) partition by list (id); create table other (id int primary key);
    create table t1 partition of t for values in (1); create table t2 partition of t for values in (2)";

#[track_caller]
fn assert_no_secret(walden: &Walden) {
    for file in walden.files_under("") {
        let content = match file.extension().is_some_and(|extension| extension == "parquet") {
            true => json!(duckdb(&format!("from '{}'", file.display()))).to_string(),
            false => std::fs::read_to_string(&file).unwrap(),
        };
        assert!(!content.contains(SECRET), "{file:?}");
    }
}

#[test]
fn a_column_through_renames_defaults_and_detached_partitions() {
    let (postgres, walden) = archived(PARTITIONED, &["--exclude-column", "t.secret*"]);
    for steps in [
        &[
            "insert into t values (1, 'hunter2'), (2, 'hunter2')",
            "alter table t add secret_too text default 'hunter2'",
        ][..],
        &[
            "alter table t rename secret to renamed",
            "alter table t1 replica identity full",
            "update t set id = id",
        ],
        &["alter table t detach partition t1", "update t1 set id = id"],
        &["alter table t1 rename renamed to again", "update t1 set id = id", "drop table t1"],
        &[
            "create table t3 partition of t for values in (3)",
            "insert into t values (3, 'hunter2')",
            "drop table t3",
        ],
        &[
            "create table t4 partition of t for values in (4)",
            "insert into t values (4, 'hunter2')",
            "alter table t detach partition t4",
        ],
    ] {
        postgres.each(steps);
        walden.once(&[]);
        assert_no_secret(&walden);
    }
    assert_eq!(walden.export("t", "latest"), postgres.table("(select id from t) chosen"));
}

#[test]
fn a_table_through_dropped_and_detached_partitions() {
    let (postgres, walden) = archived(
        &format!("{PARTITIONED}; create publication p for all tables"),
        &["--publication", "p", "--exclude", "t"],
    );
    postgres.each(&[
        "create table t3 partition of t for values in (3)",
        "insert into t values (1, 'hunter2'), (2, 'hunter2'), (3, 'hunter2'); insert into other values (1)",
        "drop table t1, t3",
        "alter table t detach partition t2",
    ]);
    walden.once(&[]);
    assert_no_secret(&walden);
    assert_eq!(pick(&walden.changes(&[]), &["_table"]), [r#""public.other""#]);
}
