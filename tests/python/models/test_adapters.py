"""peft's adapters are merged as they are loaded."""

import json
import pickle

import peft
import pytest
import torch
import transformers

import families
import samebits as sb
from families import IDS, assert_close, logits, peer_logits
from support import assert_same_bytes

pytestmark = pytest.mark.filterwarnings("ignore")


def save_adapter(tmp_path, name, kind="ForCausalLM", **options):
    families.save(name, tmp_path / "base", "ForMaskedLM" if name == "bert" else "ForCausalLM")
    base = getattr(transformers, f"AutoModel{kind}").from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter += torch.randn_like(parameter) / 10
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model.eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "use_rslora": True}),
        ("llama", {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
        ("qwen2", {"use_dora": True, "bias": "all"}),
        (
            "qwen2",
            {
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {r"1\.self_attn\.v_proj": 20},
                "lora_bias": True,
            },
        ),
        ("gemma2", {"modules_to_save": ["lm_head"]}),
        ("phi3", {"target_modules": ["qkv_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    ],
    ids=str,
)
def test_logits_equal_pefts(tmp_path, name, options):
    folder, peer = save_adapter(tmp_path, name, **options)
    peer.base_model.model.set_attn_implementation("eager")
    assert_close(logits(sb.Session(folder, threads=1)), peer_logits(peer))


def test_a_classifier_on_a_base_without_a_head(tmp_path):
    folder, peer = save_adapter(
        tmp_path,
        "bert",
        "ForSequenceClassification",
        task_type="SEQ_CLS",
        modules_to_save=["pooler"],
    )
    feeds = {"input_ids": IDS, "attention_mask": IDS * 0 + 1}
    assert_close(sb.Session(folder).run(None, feeds)[0][0], peer_logits(peer))
    assert len(sb.Classifier(folder).predict("a text")) == 2


def test_an_embedder_on_a_language_model(tmp_path):
    folder, peer = save_adapter(tmp_path, "llama", "", task_type="FEATURE_EXTRACTION")
    feeds = {"input_ids": IDS, "attention_mask": IDS * 0 + 1}
    expected = peer(torch.tensor(IDS)).last_hidden_state.detach().numpy()
    assert_close(sb.Session(folder).run(None, feeds)[0], expected)


def test_its_own_chat_template_goes_before_the_bases(tmp_path):
    folder, _ = save_adapter(tmp_path, "llama")
    (folder / "tokenizer.json").write_bytes((tmp_path / "base/tokenizer.json").read_bytes())
    (folder / "tokenizer_config.json").write_text('{"chat_template": "own"}')
    (tmp_path / "base/chat_template.jinja").write_text("the base's")
    assert sb.Generator(folder).complete([{"role": "user", "content": ""}], 1).prompt_tokens == 3


def test_it_is_quantized_with_the_bases_tokenizer_and_has_a_fingerprint_of_its_own(tmp_path):
    folder, _ = save_adapter(tmp_path, "llama", task_type="CAUSAL_LM")
    generator = sb.Generator(folder, threads=1)
    assert generator.fingerprint != sb.Generator(tmp_path / "base").fingerprint
    assert pickle.loads(pickle.dumps(generator)).generate("a") == generator.generate("a")
    assert sb.quantize_model(folder, tmp_path / "int8").verdict == "good"
    assert sb.Generator(tmp_path / "int8").has_chat_template
    expected = logits(sb.Session(folder))
    for path in folder.glob("adapter_*"):  # beside its base
        path.rename(tmp_path / "base" / path.name)
    assert_same_bytes(logits(sb.Session(tmp_path / "base")), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        (
            {"base_model_name_or_path": "/no/such/folder"},
            "a folder that exists, or a Hugging Face name",
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, message):
    path = save_adapter(tmp_path, "llama")[0] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(path.parent)


def test_another_base_and_pickled_weights_are_refused(tmp_path):
    folder, _ = save_adapter(tmp_path, "llama")
    families.save("qwen3", tmp_path / "base")
    with pytest.raises(sb.ModelError, match="does not fit its base model"):
        sb.Session(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(sb.ModelError, match="pickled weights are never read"):
        sb.Session(folder)
