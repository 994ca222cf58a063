"""Runs contenders in turn as whole processes, and prints what the operating system counted."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from servers import Postgres


@dataclass
class Sample:
    seconds: float
    cpu: float
    megabytes: float
    source_cpu: float
    output: str


@dataclass
class Contender:
    name: str
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    prepare: Callable[[], object] = lambda: None
    # Given what it printed: how many rows it really handled.
    count: Callable[[str], int] | None = None


def sample(contender: Contender, postgres: Postgres) -> Sample:
    contender.prepare()
    os.sync()
    source_before = postgres.cpu_of_ended_sessions()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        environment = {**os.environ, **contender.variables}
        process = subprocess.Popen(
            contender.command, stdout=output, stderr=log, env=environment, cwd=postgres.folder
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        log.seek(0)
        if status != 0:
            raise RuntimeError(f"{contender.name} failed:\n{log.read()[-2000:]}")
        source_cpu = postgres.cpu_of_ended_sessions() - source_before
        return Sample(
            seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, source_cpu, output.read()
        )


def race(title: str, rows: int, contenders: Sequence[Contender], postgres: Postgres, runs: int) -> None:
    """The ratio is against the first contender."""
    samples: dict[str, list[Sample]] = {contender.name: [] for contender in contenders}
    for _ in range(runs):
        for contender in contenders:
            taken = sample(contender, postgres)
            if contender.count and (counted := contender.count(taken.output)) != rows:
                raise RuntimeError(f"{contender.name} handled {counted} rows of {rows}")
            samples[contender.name].append(taken)

    print(f"\n{title}: {rows:,} rows, median of {runs}\n")
    print(
        "| | seconds | rows/s | ratio | CPU s | CPU µs/row | peak MB | source CPU s |\n|---"
        + "|--:" * 7
        + "|"
    )
    baseline = statistics.median(taken.seconds for taken in samples[contenders[0].name])
    for name, all_taken in samples.items():
        seconds = statistics.median(taken.seconds for taken in all_taken)
        cpu = statistics.median(taken.cpu for taken in all_taken)
        print(
            f"| {name} | {seconds:.2f} | {rows / seconds:,.0f} | {baseline / seconds:.2f}x | {cpu:.2f}"
            f" | {cpu / rows * 1e6:.2f} | {max(taken.megabytes for taken in all_taken):.0f}"
            f" | {statistics.median(taken.source_cpu for taken in all_taken):.2f} |",
            flush=True,
        )


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
