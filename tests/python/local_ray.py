"""A Ray instance that listens on loopback and contacts nothing else."""

import itertools
import os
import signal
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
    "PYTHONPATH": str(Path(__file__).parent),
}


def _claim(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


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

    sb.Embedder.__init__, sb.Embedder.encode = load_on_next_backend, logged_encode


@contextmanager
def local_ray(folder):
    with mock.patch.dict(os.environ, _ENVIRONMENT, WORKERS_FOLDER=str(folder)):
        import ray

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        # Even with no dashboard and no usage statistics, this server asks for clouds' metadata.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            ray.init(
                address="local",
                num_cpus=3,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=100 << 20,
                runtime_env={"worker_process_setup_hook": "local_ray.watch_workers"},
            )
        try:
            yield ray
        finally:
            ray.shutdown()
