"""Each engine with two workers on this machine, for the tests and the benchmark.

They listen on loopback only, show no dashboard, and contact no other host.
"""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pyarrow as pa

WORKERS = 2
PATIENCE = 300  # seconds, for a start on a busy machine


class Engine(NamedTuple):
    name: str
    read: Callable  # a folder of Parquet files
    write: Callable  # a table, to a new folder
    to_arrow: Callable


@contextmanager
def polars():
    import polars as pl

    def write(data, folder):
        data.sink_parquet(f"{folder}/0.parquet", compression="snappy", mkdir=True)

    yield Engine(
        "polars",
        lambda folder: pl.scan_parquet(f"{folder}/*.parquet"),
        write,
        lambda data: data.collect(engine="streaming").to_arrow(),
    )


@contextmanager
def dask():
    import dask.dataframe as dd
    from dask import config
    from distributed import Client, LocalCluster

    with (
        config.set({"distributed.comm.timeouts.connect": PATIENCE}),
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit="4GB",
            silence_logs="ERROR",
        ) as cluster,
        Client(cluster),
    ):
        yield Engine(
            "dask",
            dd.read_parquet,
            lambda data, folder: data.to_parquet(folder, write_index=False),
            lambda data: pa.Table.from_pandas(data.compute(), preserve_index=False),
        )


@contextmanager
def spark():
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": f"local[{WORKERS},3]",  # with three tries for each task
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": "4",
        "spark.python.authenticate.socketTimeout": f"{PATIENCE}s",
    }
    with mock.patch.dict(os.environ, SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable):
        session = SparkSession.builder.config(map=settings).getOrCreate()
        java = session.sparkContext._gateway.proc
        try:
            yield Engine(
                "spark",
                lambda folder: session.read.parquet(str(folder)),
                lambda data, folder: data.write.parquet(str(folder)),
                lambda data: data.toArrow(),
            )
        finally:
            session.stop()
            java.stdin.close()  # at which it exits
            java.wait(PATIENCE)


@contextmanager
def ray():
    switches = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback alone, on Linux too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray leaves one in the home folder
        "RAY_raylet_start_wait_time_s": str(PATIENCE),
        "RAY_worker_register_timeout_seconds": str(PATIENCE),
        "RAY_idle_worker_killing_time_threshold_ms": "600000",  # a new one must import torch
        "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",  # and not eight new processes for every read
    }
    with mock.patch.dict(os.environ, switches), tempfile.TemporaryDirectory() as folder:
        import ray
        import ray.data

        # Ray reads the switch for loopback when it is first imported.
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        try:
            # Even without a dashboard and usage reports, Ray's API server asks the clouds' metadata
            # addresses where it runs. Nothing here needs that server, so it is not started.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    address="local",
                    num_cpus=WORKERS,
                    num_gpus=0,
                    resources={"TPU": 0},  # whose detection asks such an address too
                    object_store_memory=2**30,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level="ERROR",
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
            logging.getLogger("ray.data").setLevel("ERROR")
            ray.data.DataContext.get_current().default_hash_shuffle_parallelism = 4
            yield Engine(
                "ray",
                lambda folder: ray.data.read_parquet(str(folder)),
                lambda data, folder: data.write_parquet(str(folder)),
                lambda data: pa.concat_tables(
                    data.iter_batches(batch_size=None, batch_format="pyarrow")
                ),
            )
        finally:
            ray.shutdown()


STARTERS = {"polars": polars, "dask": dask, "spark": spark, "ray": ray}
