from unittest.mock import patch

import pytest
import torch

from earsweep.pipeline import cluster

distributed = pytest.importorskip("distributed")


def threads_with(allowed, cores, nanny):
    with (
        patch("dask.system.CPU_COUNT", allowed),
        patch("os.cpu_count", lambda: cores),
        patch.dict("os.environ", OMP_NUM_THREADS="1"),
        patch.object(distributed.get_worker(), "nanny", nanny),
        patch.object(torch, "get_num_threads", lambda: 1),
    ):
        return cluster._remote_threads()


def test_a_worker_that_its_nanny_left_one_thread_takes_its_share_of_the_cores():
    options = {"host": cluster.LOOPBACK, "dashboard_address": None, "protocol": "tcp"}
    options["scheduler_kwargs"] = {"dashboard_address": f"{cluster.LOOPBACK}:0"}
    with distributed.LocalCluster(n_workers=2, processes=False, **options) as two, two.get_client() as client:
        cases = [(8, 64, "nanny"), (64, 64, "nanny"), (1, 1, "nanny"), (8, 64, None)]
        assert [client.submit(threads_with, *case).result() for case in cases] == [8, 32, 1, None]
