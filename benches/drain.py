"""Drains one backlog with each contender, every time from a fresh copy of the same slot."""

import json
import subprocess
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import servers
from measure import Contender, race, remove
from servers import Postgres, run
from workloads import REFERENCE, Workload

PLUGIN_OPTIONS = {"proto_version": "1", "publication_names": "everything"}


def compare(name: str, workload: Workload, runs: int, with_peers: bool) -> None:
    with servers.postgres() as postgres, ExitStack() as stack:
        end = build_backlog(postgres, workload)
        bucket = workload.round_trip and stack.enter_context(
            servers.minio(postgres.folder / "minio", workload.round_trip)
        )
        contenders = [recvlogical(postgres, end), walden(postgres, "walden", [], bucket or {})]
        contenders.append(decoding_alone(postgres))
        if name in REFERENCE:
            contenders.append(walden(postgres, "walden, stream alone", ["--catch-up-workers", "0"], {}))
            contenders += [rivet(postgres, name), debezium(postgres, workload.changes)] if with_peers else []
        race(name, workload.changes, contenders, postgres, runs)


def build_backlog(postgres: Postgres, workload: Workload) -> str:
    """Returns the LSN at which it ends."""

    def perform(step: str | Callable[[Postgres], None]) -> None:
        postgres.sql(step) if isinstance(step, str) else step(postgres)

    if workload.tls:
        postgres.require_tls()
    perform(workload.make)
    postgres.sql(
        "create publication everything for all tables; select pg_create_logical_replication_slot('backlog', 'pgoutput')"
    )
    with subprocess.Popen(
        ["psql", "-XqAt", postgres.url], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        assert other.stdin and other.stdout
        if workload.open_transaction:
            print(
                "begin; insert into orders values (0, 0, 'new') returning id;", file=other.stdin, flush=True
            )
            other.stdout.readline()
        perform(workload.load)
        other.communicate("commit;" if workload.open_transaction else "")
    return postgres.sql("checkpoint; select pg_current_wal_lsn()")


def fresh_slot(postgres: Postgres, plugin: str = "pgoutput") -> Callable[[], None]:
    def prepare() -> None:
        remove(postgres.folder / "archive")
        postgres.sql(f"""
            select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = 'contender';
            select pg_copy_logical_replication_slot('backlog', 'contender', false, '{plugin}')""")

    return prepare


def recvlogical(postgres: Postgres, end: str) -> Contender:
    options = [f"--option={name}={value}" for name, value in PLUGIN_OPTIONS.items()]
    stream = ["--slot=contender", "--start", f"--endpos={end}", "--file=/dev/null", "--fsync-interval=0"]
    return Contender(
        "pg_recvlogical",
        ["pg_recvlogical", "-d", postgres.url, *stream, *options],
        prepare=fresh_slot(postgres),
    )


def walden(postgres: Postgres, name: str, flags: list[str], bucket: dict[str, str]) -> Contender:
    variables = {"WALDEN_SOURCE": postgres.url, "WALDEN_ARCHIVE": "archive", **bucket}

    def prepare() -> None:
        fresh_slot(postgres)()
        if bucket:
            variables["WALDEN_ARCHIVE"] = f"s3://lake/{uuid.uuid4()}"

    backlog = ["--slot", "contender", "--publication", "everything", "--no-snapshot"]
    # A peer may have left a logical message of its own in the backlog.
    backlog += ["--exclude", "walden.messages"]
    command = ["walden", "run", "--once", "--json", *backlog, *flags]
    return Contender(name, command, variables, prepare, lambda output: int(json.loads(output)["changes"]))


def decoding_alone(postgres: Postgres) -> Contender:
    """What one backend needs to decode the backlog, with nothing sent anywhere."""
    options = ", ".join(f"'{name}', '{value}'" for name, value in PLUGIN_OPTIONS.items())
    query = f"select count(*) from pg_logical_slot_peek_binary_changes('backlog', null, null, {options})"
    return Contender("the server's decoding alone", ["psql", "-X", postgres.url, "-c", query])


def rivet(postgres: Postgres, workload: str) -> Contender:
    """It writes Parquet for one table only, so pgbench's four go to JSON Lines."""
    command = ["rivet", "cdc", "--no-notify", "--source", postgres.url, "--slot", "contender"]
    prepare = fresh_slot(postgres, "test_decoding")
    if workload == "orders":
        return Contender(
            "Rivet, to Parquet", [*command, "--table", "orders", "--output", "archive"], prepare=prepare
        )
    return Contender(
        "Rivet, to JSON Lines", ["sh", "-c", '"$@" | wc -l', "sh", *command], prepare=prepare, count=int
    )


def debezium(postgres: Postgres, changes: int) -> Contender:
    project, classes = Path(__file__).resolve().parent / "debezium", postgres.folder / "debezium"
    listing = classes / "classpath"
    run(
        "mvn",
        "--quiet",
        "-f",
        project / "pom.xml",
        "dependency:build-classpath",
        f"-Dmdep.outputFile={listing}",
    )
    classpath = f"{listing.read_text()}:{classes}"
    run("javac", "-cp", classpath, "-d", classes, project / "Drain.java")
    command = ["java", "-cp", classpath, "Drain", str(postgres.port), str(changes)]
    return Contender("Debezium embedded, to nothing", command, prepare=fresh_slot(postgres))
