"""A Ray cluster whose nodes listen on loopback and contact nothing else."""

import itertools
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import samebits as sb

_ENVIRONMENT = {
    # On Linux too, this makes 127.0.0.1 the node's address, with no route looked up to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_enable_metrics_collection": "0",
    # Each process takes seconds to start.
    "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A dead node is noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
    "PYTHONPATH": str(Path(__file__).parent),
}


def _claim(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def watch_workers():
    """Workers take the backends in turn and log each batch. A file `kill` kills one, mid-job."""
    folder = Path(os.environ["WORKERS_FOLDER"])
    load, encode = sb.Embedder.__init__, sb.Embedder.encode
    calls = itertools.count()

    def load_on_next_backend(self, *arguments, **options):
        turn = next(turn for turn in itertools.count() if _claim(folder / f"turn{turn}"))
        load(self, *arguments, **options, backend=sb.backends()[turn % len(sb.backends())])

    def logged_encode(self, texts, **options):
        if next(calls) == 2 and (folder / "kill").exists() and _claim(folder / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        with (folder / "log").open("a") as log:
            print(self._session.backend, file=log)
        return encode(self, texts, **options)

    complete = sb.Generator.complete

    def complete_or_hang(self, prompts, **options):
        """On a doomed node, the second batch waits for the node's death. The others wait for it."""
        if os.environ.get("IS_DOOMED") and next(calls) == 1:
            (folder / "hanging").touch()
            time.sleep(600)
        if not os.environ.get("IS_DOOMED"):
            wait_until((folder / "hanging").exists)
        return complete(self, prompts, **options)

    sb.Embedder.__init__, sb.Embedder.encode = load_on_next_backend, logged_encode
    sb.Generator.complete = complete_or_hang


_NODE = {"num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}


@contextmanager
def local_ray(folder):
    """Yields the cluster, which has its head alone."""
    with mock.patch.dict(os.environ, _ENVIRONMENT, WORKERS_FOLDER=str(folder)):
        import ray
        from ray.cluster_utils import Cluster

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        head = {"num_cpus": 3, "resources": {"TPU": 0, "seat": 1}, "include_dashboard": False}
        # Even with no dashboard and no usage statistics, this server asks for clouds' metadata.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            cluster = Cluster(initialize_head=True, head_node_args=_NODE | head)
        try:
            hook = {"worker_process_setup_hook": "local_ray.watch_workers"}
            ray.init(address=cluster.address, runtime_env=hook)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def add_doomed_node(cluster):
    """Like the head it has one seat, so two actors that each need a seat are on two nodes."""
    variables = {"IS_DOOMED": "1", "SAMEBITS_BACKEND": "portable"}
    return cluster.add_node(
        **_NODE, num_cpus=1, resources={"TPU": 0, "seat": 1}, env_vars=variables
    )
