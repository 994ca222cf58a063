"""Rebuilds one table as it was at a point, and writes it out as Parquet.

    spark-submit examples/rebuild_table.py s3://lake/shop public.orders 2027-03-01 s3a://lake/orders-in-march

The driver needs `walden` on its PATH, to plan the read. The executors need only Spark.
"""

import argparse
import json
import subprocess
import sys

from pyspark.sql import SparkSession


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("archive", "table", "point", "output"):
        parser.add_argument(name)
    options = parser.parse_args()

    choices = [f"--archive={options.archive}", f"--table={options.table}", f"--at={options.point}"]
    command = ["walden", "sql", "--engine=spark", "--temporary", "--json", *choices]
    planned = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if planned.returncode != 0:
        sys.exit(planned.returncode)
    plan = json.loads(planned.stdout)
    states = [view["name"] for view in plan["views"] if not view["changes"]]
    if len(states) != 1:
        parser.error(f"{options.table} is {len(states)} tables; name one, with its schema")

    spark = SparkSession.builder.appName(f"rebuild {options.table}").getOrCreate()
    for statement in plan["statements"]:
        spark.sql(statement)
    spark.table(states[0]).write.parquet(options.output, compression="zstd")
    spark.stop()


if __name__ == "__main__":
    main()
