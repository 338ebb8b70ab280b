import json

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.runtimes.base import Span
from tests.checkpoints import write_tiny
from tests.extras import need
from tests.oracle import TINY_TOKENS
from tests.runtimes.contract.mlx_subject import NEEDS
from tests.runtimes.forward import forward, load

need(NEEDS, "mlx")


def write_seeded(folder, dtype="float32", **config):
    """Writes any architecture with mlx-lm's initial weights, and returns the model."""
    import mlx.core as mx
    from mlx_lm.utils import _get_classes, save_model

    config = {"vocab_size": 203, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2} | config
    mx.random.seed(0)
    model_class, arguments = _get_classes(config)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(getattr(mx, dtype))
    save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()


def test_sequences_of_different_lengths_are_decoded_in_one_pass(tmp_path):
    runtime, lengths = load(write_tiny(tmp_path), runtime="mlx"), [3, 70, 33]
    expected, spans = forward(runtime, TINY_TOKENS[:71])[lengths], []
    for length in lengths:
        forward(runtime, TINY_TOKENS[:length], state := runtime.new_state())
        spans.append(Span(state, [TINY_TOKENS[length]], 1))
    model, passes = runtime._model, []
    runtime._model = lambda tokens, cache: passes.append(tokens.shape) or model(tokens, cache=cache)
    np.testing.assert_allclose(runtime.step(spans), expected, atol=1e-3)
    assert passes == [(3, 1)]


MAMBA = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 4}
GPT2 = {"n_ctx": 64, "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 64, "layer_norm_epsilon": 1e-5}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "rms_norm_eps": 1e-5}
FALCON = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 8, **HEADS}


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        pytest.param({"model_type": "mamba", **MAMBA}, 1e-3, id="only recurrent layers"),
        pytest.param({"model_type": "falcon_h1", **FALCON}, 1e-3, id="two states in a layer"),
        pytest.param({"model_type": "gpt2", **GPT2}, 1e-3, id="learned positions"),
        pytest.param({"model_type": "llama", "dtype": "bfloat16", **HEADS}, 0.1, id="bfloat16"),
    ],
)
def test_other_kinds_of_state_survive_an_export_and_a_batch(tmp_path, config, tolerance):
    import mlx.core as mx

    expected = np.array(write_seeded(tmp_path, **config)(mx.array([TINY_TOKENS[:33]]))[0].astype(mx.float32))
    runtime = load(tmp_path, runtime="mlx", kv_memory=1 << 20)
    first, copy, short = (runtime.new_state() for _ in range(3))
    forward(runtime, TINY_TOKENS[:32], first)
    forward(runtime, TINY_TOKENS[:5], short)
    runtime.import_state(copy, 32, runtime.export_state(first, 0))
    logits = runtime.step([Span(copy, [TINY_TOKENS[32]], 1), Span(short, [TINY_TOKENS[5]], 1)])
    np.testing.assert_allclose(logits, expected[[32, 5]], atol=tolerance)


def test_an_unknown_kind_of_cache_is_named(tmp_path, monkeypatch):
    from mlx_lm.models import cache, llama

    monkeypatch.setattr(llama.Model, "make_cache", lambda _: [cache.ChunkedKVCache(8)])
    with pytest.raises(ModelError, match="ChunkedKVCache"):
        load(write_tiny(tmp_path), runtime="mlx")


def test_a_models_own_code_is_never_run(tmp_path):
    (write_tiny(tmp_path, model_file="own.py") / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="model_file"):
        load(tmp_path, runtime="mlx")
    assert not (tmp_path / "ran").exists()


def test_a_missing_tensor_gives_a_one_line_error(tmp_path):
    with pytest.raises(ModelError, match=r"\A.*model\.norm\.weight.*\Z"):
        load(write_tiny(tmp_path, edit=lambda tensors: tensors.pop("model.norm.weight")), runtime="mlx")
