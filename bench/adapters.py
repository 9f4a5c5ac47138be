"""The peak memory of a process that trains adapters, on a float32 base and on a converted one."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

_SETTINGS = ((64, True), (256, True), (256, False))
_STEPS = 2


def _peak_mb() -> float:
    (kb,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kb) * 1024 / 1e6


def _train(name: str, converted: str | None, tokens: int, checkpointing: bool) -> list[float]:
    """The peak after the imports, and at the end."""
    import torch
    import torch._dynamo  # the optimizer would import it later
    from accelerate import init_empty_weights
    from transformers import AutoConfig, LlamaForCausalLM

    import samebits.torch as sbt

    imports = _peak_mb()
    model: Any
    if converted:
        with init_empty_weights():
            model = LlamaForCausalLM(AutoConfig.from_pretrained(name))
        sbt.convert(model, state_dict=torch.load(converted), quiet=True)
    else:
        model = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    sbt.add_lora(model, ".*_proj").train()
    if checkpointing:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
    ids = torch.arange(1000, 1000 + tokens)[None]
    for _ in range(_STEPS):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [imports, _peak_mb()]


def _in_new_process(*arguments: Any) -> Any:
    return json.loads(subprocess.check_output([sys.executable, __file__, json.dumps(arguments)]))


def measure(name: str, converted: Path) -> list[dict[str, Any]]:
    rows = []
    for tokens, checkpointing in _SETTINGS:
        plain, ours = (
            _in_new_process(name, x, tokens, checkpointing) for x in (None, str(converted))
        )
        float_mb, converted_mb = (peak - imports for imports, peak in (plain, ours))
        rows.append(
            {
                "tokens": tokens,
                "checkpointing": checkpointing,
                "float_mb": float_mb,
                "converted_mb": converted_mb,
                "share": converted_mb / float_mb,
                "whole_share": ours[1] / plain[1],
            }
        )
    return rows


if __name__ == "__main__":
    print(json.dumps(_train(*json.loads(sys.argv[1]))))
