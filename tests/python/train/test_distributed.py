import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_two_ranks_train_one_model_and_agree_on_its_static_ranges(tmp_path):
    script = Path(__file__).with_name("ddp_rank.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    # One rank has the batches' largest values, and the other their smallest. NaN did not count.
    low, high = (30 * second["x"].min() - 1) / 31, (30 * first["x"].max() + 1) / 31
    assert first["state"]["0.act_range"].tolist() == pytest.approx(
        [low.item(), high.item()], rel=1e-5
    )
    assert first["state"]["0.act_batches"] == 31
    assert second["losses"][-1] < second["losses"][0] / 2
    assert second["sharded_losses"] == second["losses"]  # FSDP2 and DDP
    assert not torch.equal(first["gradient"], second["gradient"])
