"""Loads into PostgreSQL, beside its own ways of doing the same."""

import json

import servers
from measure import Contender, race, remove
from servers import Postgres, run
from workloads import ORDERS_TABLE, REFERENCE, insert_orders, make_pgbench, run_pgbench

ROWS = 2_000_000
# Ends once the subscription has every transaction of the backlog.
AWAIT_SUBSCRIPTION = """
    do $$ begin
        while coalesce((select max(remote_lsn) from pg_replication_origin_status), '0/0') < '{end}' loop
            perform pg_sleep(0.01); commit;
        end loop;
    end $$"""


def compare(runs: int) -> None:
    first_load(runs)
    backlog(runs)


def database(target: Postgres, name: str) -> str:
    return target.url.removesuffix("postgres") + name


def rows_added(output: str) -> int:
    return sum(table["added"] for table in json.loads(output)["tables"])


def first_load(runs: int) -> None:
    with servers.postgres() as source, servers.postgres() as target:
        source.sql(ORDERS_TABLE + insert_orders(ROWS) + "vacuum analyze; checkpoint")
        run(*source.walden("run", "--once"))
        copy = database(target, "copy")

        def start_afresh() -> None:
            target.sql("drop database if exists copy; create database copy; checkpoint")
            (target.folder / "copy.duckdb").unlink(missing_ok=True)
            remove(target.folder / "batches")

        def load(name: str, into: str) -> Contender:
            return Contender(
                name, source.walden("load", "--into", into), prepare=start_afresh, count=rows_added
            )

        dump = ["sh", "-c", 'pg_dump -t orders "$0" | psql -Xq -v ON_ERROR_STOP=1 "$1"', source.url, copy]
        targets = {"PostgreSQL": copy, "DuckDB": "duckdb:copy.duckdb", "a folder": "batches"}
        loads = [load(f"walden load, into {name}", into) for name, into in targets.items()]
        race(
            "a first load of orders",
            ROWS,
            [Contender("pg_dump, psql", dump, prepare=start_afresh), *loads],
            target,
            runs,
        )

        idle = [Contender(load.name, load.command) for load in loads]
        for contender in idle:
            run("env", "-C", target.folder, *contender.command)
        race("a load with nothing new", 1, idle, target, runs)


def backlog(runs: int) -> None:
    with servers.postgres() as source, servers.postgres() as target:
        make_pgbench(source)
        run(*source.walden("run", "--once"))
        source.sql("select pg_create_logical_replication_slot('backlog', 'pgoutput')")
        target.sql("create database before")
        run(*source.walden("load", "--into", database(target, "before")))
        run("psql", database(target, "before"), "-c", "vacuum analyze")
        run_pgbench(source)
        end = source.sql("select pg_current_wal_insert_lsn()")
        source.sql("update pgbench_branches set filler = 'end' where bid = 1")
        run(*source.walden("run", "--once"))
        copy = database(target, "copy")

        def start_afresh() -> None:
            target.sql("drop database if exists copy; create database copy template before; checkpoint")

        def subscribe() -> None:
            start_afresh()
            source.sql("select pg_copy_logical_replication_slot('backlog', 'copy', false)")
            options = "create_slot = false, copy_data = false, enabled = false"
            run(
                "psql",
                copy,
                "-c",
                f"create subscription copy connection '{source.url}' publication walden with ({options})",
            )

        steps = [
            "alter subscription copy enable",
            AWAIT_SUBSCRIPTION.format(end=end),
            "drop subscription copy",
        ]
        native = ["psql", "-v", "ON_ERROR_STOP=1", copy, *(f"--command={step}" for step in steps)]
        contenders = [
            Contender("a subscription", native, prepare=subscribe),
            Contender("walden load", source.walden("load", "--into", copy), prepare=start_afresh),
        ]
        target.sql("alter system set wal_retrieve_retry_interval = '10ms'; select pg_reload_conf()")
        race("the pgbench backlog, into PostgreSQL", REFERENCE["pgbench"].changes, contenders, target, runs)
        totals = (
            "select count(*), sum(delta), (select sum(abalance) from pgbench_accounts) from pgbench_history"
        )
        if run("psql", "-At", copy, "-c", totals) != source.sql(totals):
            raise RuntimeError("the loaded database differs from the source")
