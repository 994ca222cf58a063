"""The views beside a plain export, and an update of an Iceberg table beside writing it anew."""

import json
import shutil

import servers
from measure import Contender, race, remove
from servers import run
from workloads import ORDERS_TABLE, insert_orders

AGGREGATE = "select status, count(*), sum(amount), max(updated_at) from {} group by status"


def views(runs: int) -> None:
    rows = 2_000_000
    with servers.postgres() as postgres:
        postgres.sql(ORDERS_TABLE + insert_orders(rows))
        run(*postgres.walden("run", "--once"))
        postgres.sql("update orders set status = 'lost', amount = amount + 1 where id % 10 = 0; checkpoint")
        run(*postgres.walden("run", "--once"))
        run(*postgres.walden("export", "--output", str(postgres.folder / "orders.parquet")))
        statements = json.loads(run(*postgres.walden("sql")))["statements"]
        run("duckdb", postgres.folder / "views.duckdb", stdin=";\n".join(statements))
        contenders = [
            Contender(
                name,
                ["duckdb", "-noheader", "-list", "views.duckdb", AGGREGATE.format(table)],
                count=lambda output: sum(int(line.split("|")[1]) for line in output.splitlines()),
            )
            for name, table in [("a plain export", "'orders.parquet'"), ("the state view", "public.orders")]
        ]
        race("an aggregate in DuckDB, after 200,000 updates", rows, contenders, postgres, 3 * runs)


def iceberg(runs: int) -> None:
    rows = 10_000_000
    with servers.postgres() as postgres:
        postgres.sql(ORDERS_TABLE + insert_orders(rows))
        run(*postgres.walden("run", "--once", "--iceberg"))
        tables, before = postgres.folder / "archive" / "iceberg", postgres.folder / "before"
        tables.rename(before)
        postgres.sql("update orders set status = 'lost' where id % 1000 = 0; checkpoint")
        run(*postgres.walden("run", "--once"))

        def restore() -> None:
            remove(tables)
            shutil.copytree(before, tables)

        def count(output: str) -> int:
            return int(json.loads(output)["tables"][0]["rows"])

        contenders = [
            Contender(
                "writing it anew", postgres.walden("iceberg"), prepare=lambda: remove(tables), count=count
            ),
            Contender("10,000 updates", postgres.walden("iceberg"), prepare=restore, count=count),
        ]
        race("the Iceberg table of orders", rows, contenders, postgres, runs)
