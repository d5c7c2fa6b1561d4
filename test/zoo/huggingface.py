"""Tiny Hugging Face models with random weights."""

from torch import nn

from test.zoo.build import C, Case, N, Net, case, classify, randn, tokens

_HF = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.4,
}


def _logits(core):
    return Net(lambda m, x: m.core(x).logits, core=core)


def _language_model(core):
    model = Net(lambda m, x: m.core(x, use_cache=False).logits.transpose(1, 2), core=core)
    return Case(model, tokens(4), tokens(4), nn.CrossEntropyLoss())


@case("hf/gpt2")
def _():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=7,
        n_positions=6,
        n_embd=8,
        n_layer=1,
        n_head=2,
        n_inner=8,
        initializer_range=0.4,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return _language_model(GPT2LMHeadModel(config))


@case("hf/llama")
def _():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=7, num_key_value_heads=1, max_position_embeddings=6, **_HF)
    return _language_model(LlamaForCausalLM(config))


@case("hf/bert")
def _():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=7,
        max_position_embeddings=6,
        num_labels=C,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        **_HF,
    )
    return classify(_logits(BertForSequenceClassification(config)), tokens(4))


@case("hf/vit")
def _():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=4, patch_size=2, num_channels=1, num_labels=C, **_HF)
    return classify(_logits(ViTForImageClassification(config)), randn(N, 1, 4, 4))
