"""Ordinary models from other libraries train with no refusal and no mark, and resume."""

import peft
import pytest
import schedulefree
import timm
import torch
import transformers

from plain import SAMPLES, assert_as_plain, net, trained

TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "decoder_start_token_id": 0}
LANGUAGE = {
    "GPT2LMHeadModel": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "LlamaForCausalLM": DECODER | {"max_position_embeddings": 4, "rope_parameters": DYNAMIC},
    "Qwen3ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | EXPERTS | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": DECODER | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
    "BertForMaskedLM": TEXT,
    "RobertaForTokenClassification": TEXT | {"num_labels": 32},
    "T5ForConditionalGeneration": SEQ2SEQ
    | {"d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2},
    "BartForConditionalGeneration": SEQ2SEQ
    | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
}
VISION = {
    "test_resnet": {},
    "test_efficientnet": {"drop_path_rate": 0.1},
    "test_efficientnet_evos": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_vit": {"img_size": 32, "depth": 1},
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, lora_dropout=0.1),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True),
    "ia3": peft.IA3Config,
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def language(name, wrap=lambda model: model, **changes):
    kind = getattr(transformers, name)
    model = wrap(kind(kind.config_class(**LANGUAGE[name] | changes)).eval())
    ids = torch.randint(3, 32, (SAMPLES, 8))
    labels = ids.masked_fill(torch.arange(8) > torch.randint(2, 8, (SAMPLES, 1)), -100)
    return {
        "model": model,
        "train": [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)],
        "loss": lambda model, batch: model(**batch).loss,
    }


def assert_trains(make):
    local = trained(make)
    assert local.built.backend.reproducible
    assert all(module.training for module in local.model.modules())


@pytest.mark.parametrize("name", LANGUAGE)
def test_transformers(name):
    assert_trains(lambda: language(name))


@pytest.mark.parametrize("name", VISION)
def test_timm(name):
    def make():
        images = [(torch.randn(3, 32, 32), number % 3) for number in range(SAMPLES)]
        return {"model": timm.create_model(name, num_classes=3, **VISION[name]), "train": images}

    assert_trains(make)


@pytest.mark.parametrize("name", ADAPTERS)
def test_peft(name):
    def adapt(model):
        return peft.get_peft_model(model, ADAPTERS[name]())

    assert_trains(lambda: language("LlamaForCausalLM", adapt))


def test_a_models_own_loss_over_padded_text_is_that_of_one_large_batch():
    assert_as_plain(lambda: language("Qwen3ForCausalLM"))


def test_a_schedule_free_optimizers_own_weights_are_exported():
    def make():
        model = net()
        return {
            "model": model,
            "optimizer": schedulefree.AdamWScheduleFree(model.parameters(), 0.1),
        }

    local, other = trained(make), trained(make)
    exported = local.replica.state.weights().model
    assert torch.equal(local.model[0].weight, other.model[0].weight)
    other.built.workload.optimizer.eval()
    assert torch.equal(exported["0.weight"], other.model[0].weight)
    assert not torch.equal(exported["0.weight"], local.model[0].weight)
