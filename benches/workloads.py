"""Backlogs to drain. Each makes its tables, and then, once the slot exists, its changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from servers import Postgres, run

ORDERS_TABLE = """
    create table orders (
        id bigint primary key, customer_id int not null, status text not null, amount numeric(12, 2),
        score float8, paid bool, created_at timestamptz, updated_at timestamptz, token uuid, note text, attrs jsonb);
"""
ORDER_VALUES = """
    n, n * 7919 % 100000, ('{new,paid,shipped,returned}'::text[])[n % 4 + 1], (random() * 10000)::numeric(12, 2),
    random(), n % 3 = 0, now() - interval '300 days' * random(), now(), gen_random_uuid(),
    md5(n::text) || ' order note', jsonb_build_object('k', n % 97, 'tag', 't' || n % 13)
"""


def transactions(count: int, statement: str) -> str:
    """`statement` once for each `t` from 0, each time in a transaction of its own."""
    return f"""
        set synchronous_commit = off;
        do $$ declare t bigint; begin for i in 0 .. {count - 1} loop t := i; {statement}; commit; end loop; end $$;
    """


def insert_orders(rows: int, per_transaction: int = 1000) -> str:
    ids = f"generate_series(t * {per_transaction} + 1, (t + 1) * {per_transaction})"
    return transactions(rows // per_transaction, f"insert into orders select {ORDER_VALUES} from {ids} n")


def update_orders(rows: int) -> str:
    changes = "status = 'shipped', amount = amount + 1, updated_at = now()"
    return transactions(
        rows // 1000, f"update orders set {changes} where id between t * 1000 + 1 and t * 1000 + 1000"
    )


def make_pgbench(postgres: Postgres) -> None:
    run("pgbench", "-i", "-s", "10", "-q", postgres.url)
    postgres.sql("alter table pgbench_history replica identity full")


def run_pgbench(postgres: Postgres) -> None:
    run("pgbench", "-n", "-c", "2", "-t", "75000", postgres.url + "?options=-csynchronous_commit%3Doff")


@dataclass
class Workload:
    changes: int
    make: str | Callable[[Postgres], None]
    load: str | Callable[[Postgres], None]
    tls: bool = False
    # Another session writes before the load, and commits after it.
    open_transaction: bool = False
    # The archive is in MinIO, this many seconds away.
    round_trip: float | None = None


ORDERS = Workload(2_000_000, ORDERS_TABLE, insert_orders(2_000_000))
REFERENCE = {"orders": ORDERS, "pgbench": Workload(600_000, make_pgbench, run_pgbench)}

WIDE_TYPES = [
    ("int", "n"),
    ("text", "'v' || n % 1000"),
    ("float8", "random()"),
    ("timestamptz", "now()"),
] * 50
WIDE_COLUMNS = ", ".join(f"c{index} {name}" for index, (name, _) in enumerate(WIDE_TYPES[1:]))
WIDE_VALUES = ", ".join(value for _, value in WIDE_TYPES[1:])
SHAPES = {
    "one-row-transactions": Workload(500_000, ORDERS_TABLE, insert_orders(500_000, per_transaction=1)),
    "full-identity-updates": Workload(
        1_000_000,
        ORDERS_TABLE + insert_orders(1_000_000) + "alter table orders replica identity full",
        update_orders(1_000_000),
    ),
    "200-columns": Workload(
        200_000,
        f"create table wide (id bigint primary key, {WIDE_COLUMNS})",
        transactions(
            200, f"insert into wide select t * 1000 + n, {WIDE_VALUES} from generate_series(1, 1000) n"
        ),
    ),
    "1mb-values": Workload(
        1000,
        """create table large (id bigint primary key, body text);
           alter table large alter body set storage external;
           create function noise() returns text immutable language sql
               as $$ select string_agg(md5(n::text), '') from generate_series(1, 65536) n $$""",
        transactions(
            100,
            "insert into large select t * 10 + n, substr(noise(), (t * 997 + n)::int, 1 << 20) from generate_series(1, 10) n",
        ),
    ),
    "2000-tables": Workload(
        2_000_000,
        ORDERS_TABLE
        + transactions(2000, "execute format('create table t%s (like orders including all)', t)"),
        transactions(
            40_000,
            f"execute 'insert into t' || t % 2000 || $q$ select {ORDER_VALUES} from generate_series($1, $1 + 49) n $q$ using t * 50",
        ),
    ),
    "open-transaction": replace(ORDERS, changes=2_000_001, open_transaction=True),
    "tls": replace(ORDERS, tls=True),
    "minio-50ms": replace(ORDERS, round_trip=0.05),
    "one-transaction": Workload(
        10_000_000, ORDERS_TABLE, insert_orders(10_000_000, per_transaction=10_000_000)
    ),
    "ten-times": Workload(20_000_000, ORDERS_TABLE, insert_orders(20_000_000)),
}
