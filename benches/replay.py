"""Snapshots and exports, beside DuckDB doing the same."""

import json
import sys

import servers
from measure import Contender, race, remove
from servers import Postgres, run
from workloads import ORDERS_TABLE, insert_orders, update_orders

ROWS = 2_000_000
DUCKDB = """
import importlib.resources, sys, duckdb
database = duckdb.connect(config={"autoinstall_known_extensions": False})
if len(sys.argv) > 2:
    folder = importlib.resources.files("duckdb_extension_postgres_scanner")
    database.load_extension(str(next(folder.rglob("*.duckdb_extension"))))
    database.execute(f"attach '{sys.argv[2]}' as source (type postgres, read_only)")
database.execute("set enable_progress_bar = false")
print(database.execute(f"copy ({sys.argv[1]}) to 'duckdb.parquet' (compression zstd)").fetchone()[0])
"""
LATEST_ROW_FOR_EACH_KEY = """
    select columns(lambda name: name not like '\\_%' escape '\\') from (
        select *, 'insert' as _op, 0 as _seq from 'archive/snapshots/*/*/*.parquet'
        union all by name
        from read_parquet('archive/changes/*/*/*.parquet', hive_partitioning = false))
    qualify row_number() over (partition by id order by _seq desc) = 1 and _op <> 'delete'
"""


def duckdb(name: str, query: str, source: Postgres | None = None) -> Contender:
    command = [sys.executable, "-c", DUCKDB, query]
    if source:
        command.append(source.url)
    return Contender(name, command, count=int)


def export(postgres: Postgres, name: str, *flags: str) -> Contender:
    command = postgres.walden("export", "--table", "orders", *flags)
    return Contender(name, command, count=lambda output: int(json.loads(output)["tables"][0]["rows"]))


def snapshot_and_export(runs: int) -> None:
    with servers.postgres() as postgres:
        postgres.sql(ORDERS_TABLE + insert_orders(ROWS) + "vacuum analyze; checkpoint")

        def start_afresh() -> None:
            remove(postgres.folder / "archive")
            postgres.sql(
                "drop publication if exists walden; select pg_drop_replication_slot(slot_name) from pg_replication_slots"
            )

        def rows_copied(_: str) -> int:
            manifests = map(json.loads, run(*postgres.walden("log")).splitlines())
            return sum(file["rows"] for manifest in manifests for file in manifest.get("added", []))

        scanner = duckdb("DuckDB's Postgres scanner", "from source.public.orders", postgres)
        first_run = Contender(
            "walden run --once", postgres.walden("run", "--once"), prepare=start_afresh, count=rows_copied
        )
        race("a snapshot of orders", ROWS, [scanner, first_run], postgres, runs)

        postgres.sql(update_orders(ROWS) + "checkpoint")
        run(*postgres.walden("run", "--once", "--no-compact"))
        history = postgres.walden("history", "--table", "orders", "--output", "history.parquet")
        contenders = [
            duckdb("DuckDB's window query", LATEST_ROW_FOR_EACH_KEY),
            export(postgres, "walden export", "--output", "orders.parquet"),
            export(postgres, "walden export, to CSV", "--output", "orders.csv"),
            Contender("walden history", history),
            Contender("walden changes, to JSON Lines", postgres.walden("changes", "--output", "changes")),
            Contender("walden verify --source", postgres.walden("verify", "--source", postgres.url)),
        ]
        race("orders after an update of every row", ROWS, contenders, postgres, runs)


def large_export(runs: int) -> None:
    rows = 16_000_000
    with servers.postgres() as postgres:
        postgres.sql(ORDERS_TABLE + insert_orders(rows))
        size = postgres.sql("select pg_size_pretty(pg_relation_size('orders'))")
        run(*postgres.walden("run", "--once"))
        postgres.sql(update_orders(rows // 2) + "checkpoint")
        run(*postgres.walden("run", "--once", "--no-compact"))
        contenders = [
            export(postgres, f"--memory {memory}", "--memory", memory, "--output", "orders.parquet")
            for memory in ("256MiB", "64MiB")
        ]
        race(f"an export of {size} of orders, half of them updated", rows, contenders, postgres, runs)
