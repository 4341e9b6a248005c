import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from envs.errors import BadInput
from tests import tiny
from tests.training.parts import Chatter, gradient, play, relative_error, shake, tokens_of, trainable
from training.config import RunConfig
from training.policy import loading
from training.policy.adapter_files import adapter_settings
from training.policy.engine import Engine

IDS = torch.tensor([[20, 21, 22, 23]])


@pytest.mark.parametrize(
    ("device", "capability", "precision"),
    [("cpu", 0, "float32"), ("mps", 0, "float32"), ("cuda", 7, "fp16"), ("cuda", 8, "bf16"), ("cuda", 9, "bf16")],
)
def test_precision_follows_the_hardware(device, capability, precision):
    assert loading.pick_precision(device, capability) == precision


def test_plain_peft_loads_a_saved_adapter(tiny_model, tmp_path):
    policy = trainable(tiny_model, lora_rank=4, lora_targets=("q_proj", "v_proj"))
    policy.save(tmp_path / "adapter")
    expected = policy.model(IDS).logits
    assert torch.equal(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits, expected)
    assert torch.equal(loading.load(str(tmp_path / "adapter")).model(IDS).logits, expected)
    assert not torch.equal(loading.load(tiny_model).model(IDS).logits, expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template == tiny.CHATML
    assert adapter_settings(tmp_path / "adapter")["lora_targets"] == ("q_proj", "v_proj")


def test_weights_are_taken_back_only_by_a_model_of_their_shape(tiny_model, tmp_path):
    policy = trainable(tiny_model)
    policy.save(tmp_path / "adapter")
    expected = policy.model(IDS).logits
    shake(policy, 0.1, seed=5)
    policy.take_weights(tmp_path / "adapter")
    assert torch.equal(policy.model(IDS).logits, expected)
    for other in ({"lora_rank": 4}, {"lora_targets": ("q_proj",)}, {"full_finetune": True}):
        with pytest.raises(BadInput, match="another model"):
            trainable(tiny_model, **other).take_weights(tmp_path / "adapter")


def test_a_model_that_cannot_be_used_is_refused_with_the_remedy(tiny_model, tmp_path):
    def copy(name):
        return Path(shutil.copytree(tiny_model, tmp_path / name))

    (copy("bare") / "chat_template.jinja").unlink()
    (copy("pickled") / "model.safetensors").rename(tmp_path / "pickled" / "pytorch_model.bin")
    (copy("torn") / "model.safetensors").write_bytes(b"torn")
    config = json.loads((copy("custom") / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (tmp_path / "custom" / "config.json").write_text(json.dumps(config))
    for name, kind in (("novel", "from_the_future"), ("encoder", "t5")):
        (copy(name) / "config.json").write_text(json.dumps({"model_type": kind}))
    (copy("headless") / "config.json").write_text(json.dumps(config | {"model_type": "llama", "mlp_bias": True}))
    (tmp_path / "quantized").mkdir()
    (tmp_path / "quantized" / "q4.gguf").write_bytes(b"GGUF")
    for name, words in {
        "novel": "architecture from_the_future",
        "encoder": "architecture t5, which is not a causal",
        "headless": "would be random",
        "quantized": "is in GGUF",
        "quantized/q4.gguf": "is in GGUF",
    }.items():
        with pytest.raises(BadInput, match=words):
            loading.load(str(tmp_path / name))
    advice = {"bare": "no chat template", "pickled": "never loads pickled", "torn": "could not be loaded"}
    for name, words in (advice | {"custom": "its own code", "missing": "spelling"}).items():
        with pytest.raises(BadInput, match=words):
            loading.load(str(tmp_path / name))


def test_targets_that_name_no_layer_list_those_that_exist(tiny_model):
    with pytest.raises(BadInput, match="down_proj, gate_proj"):
        trainable(tiny_model, lora_targets=("query",))


def test_dropout_is_off_even_in_training_mode(tmp_path):
    policy = trainable(tiny.build(tmp_path, attention_dropout=0.5))
    policy.model.train()
    assert torch.equal(policy.model(IDS).logits, policy.model(IDS).logits)


def test_a_four_bit_model_samples_and_trains_on_the_tree(tmp_path):
    model = tiny.build(tmp_path, hidden_size=64, head_dim=16, intermediate_size=128)
    policy = loading.for_training(loading.load(model, four_bit=True), RunConfig())
    assert policy.model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.uint8
    rows = [tokens_of(episode) for episode in play(Engine(policy), Chatter())]
    gradients = []
    for name in ("tree", "plain"):
        engine = Engine(policy, name)
        assert engine.name == name
        engine.backward(rows, [torch.ones(len(row.choices)) for row in rows])
        gradients.append(gradient(policy))
    assert relative_error(*gradients) < 0.05
