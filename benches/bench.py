"""Times walden beside its peers. Only ratios within one run mean anything."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import commands
import drain
import lake
import latency
import load
import replay
import upkeep
from workloads import REFERENCE, SHAPES

OTHERS = {
    "snapshot": replay.snapshot_and_export,
    "large-export": replay.large_export,
    "load": load.compare,
    "views": lake.views,
    "iceberg": lake.iceberg,
    "compaction": upkeep.compaction,
    "commands": commands.everything,
    "freshness": latency.freshness,
    "opening": latency.opening,
}


def main() -> None:
    backlogs = REFERENCE | SHAPES
    groups = {"reference": [*REFERENCE], "shapes": [*SHAPES], "all": [*backlogs, *OTHERS]}
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"{', '.join([*groups, *groups['all']])} (default: reference)"
    )
    parser.add_argument("--runs", type=int, default=3, help="runs of each contender; the median is shown")
    parser.add_argument("--peers", action="store_true", help="add Rivet, and Debezium (needs Java and Maven)")
    options = parser.parse_args()
    parts = [part for name in options.parts or ["reference"] for part in groups.get(name, [name])]
    if unknown := set(parts) - set(groups["all"]):
        parser.error(f"there is no part {unknown.pop()}")
    # A child's peak memory starts at its parent's, so each part gets a fresh, small one.
    for part in parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            if part in backlogs:
                fresh.submit(drain.compare, part, backlogs[part], options.runs, options.peers).result()
            else:
                fresh.submit(OTHERS[part], options.runs).result()


if __name__ == "__main__":
    main()
