import pytest
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.support.checkpoints import make_tokenizer, random_model


@pytest.fixture(scope="package")
def model():
    """Text-only, so that no other part of the plugin acts on it."""
    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes, **heads)
    return random_model(AutoModelForCausalLM, config).eval()


@pytest.fixture(scope="package")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return path
