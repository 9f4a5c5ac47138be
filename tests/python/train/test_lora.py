"""Adapters on a quantized base: samebits' own, and peft's."""

import copy

import peft
import pytest
import torch

import decoders
import samebits as sb
import samebits.torch as sbt
from training import distance, same_bytes

NF4 = sb.Rule(".*_proj", weight_qtype="nf4", tile_size=32)
IDS = torch.arange(24).reshape(2, 12) * 7


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return decoders.save("llama", tmp_path_factory.mktemp("base"))


def converted(model):
    return sbt.convert(copy.deepcopy(model), NF4, quiet=True)


def with_peft(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"])
    )


def with_own(model):
    return sbt.add_lora(model, r".*\.(q|down)_proj", rank=4, alpha=8)


def train(model):
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] * 0.8
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda x: with_own(converted(x)),
        lambda x: with_peft(converted(x)),
        lambda x: converted(with_peft(copy.deepcopy(x))),
        lambda x: converted(with_own(copy.deepcopy(x))),
    ],
)
def test_only_the_adapters_train_and_they_merge_or_export_beside_the_base(make, base, tmp_path):
    torch.manual_seed(0)
    model = make(base)
    assert same_bytes(model(IDS).logits, converted(base)(IDS).logits)
    trained = [name for name, x in train(model).named_parameters() if x.requires_grad]
    assert len(trained) == 8 and all("lora_" in name for name in trained)
    expected = model(IDS).logits
    sbt.export(model, None, tmp_path, tokenizer=decoders.tokenizer())
    assert distance(decoders.logits(tmp_path, IDS[0].tolist()), expected[0]) < 1e-4
    merged = sbt.merge_lora(model)
    assert not any("lora" in name for name in merged.state_dict())
    assert distance(merged(IDS).logits, expected) < 1e-4


def test_the_adapters_compute_what_pefts_do_under_the_names_that_it_saves(base):
    theirs = train(
        with_peft(
            sbt.quantize_module(copy.deepcopy(base), sb.Rule(weight_qtype="int8"), quiet=True)
        )
    )
    ours = with_own(
        sbt.quantize_module(copy.deepcopy(base), sb.Rule(weight_qtype="int8"), quiet=True)
    )
    saved = {
        k.removeprefix("base_model.model."): x
        for k, x in peft.get_peft_model_state_dict(theirs).items()
    }
    assert not ours.load_state_dict(saved, strict=False).unexpected_keys
    assert distance(ours(IDS).logits, theirs(IDS).logits) < 1e-5
    sbt.quantize_module(theirs, sb.Rule(weight_qtype="int2"), quiet=True)
    assert {type(x) for name, x in theirs.named_modules() if name.endswith("lora_A.default")} == {
        torch.nn.Linear
    }


def test_what_cannot_be_adapted_or_merged_is_refused(base):
    with pytest.raises(sb.Error, match=r"call samebits.torch.merge_lora"):
        with_peft(converted(base)).merge_and_unload()
    for call, message in (
        (lambda x: sbt.add_lora(x, "q_proj"), "module_path is 'q_proj'.*self_attn.q_proj"),
        (lambda x: sbt.add_lora(x, rank=0), "rank is 0"),
        (lambda x: sbt.add_lora(with_own(x)), "q_proj' has an adapter already"),
        (sbt.merge_lora, "no adapter to merge"),
    ):
        with pytest.raises(sb.Error, match=message):
            call(converted(base))
