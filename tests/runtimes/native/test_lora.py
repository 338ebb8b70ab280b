"""An adapter gives the logits of merged weights and of peft, in either format, or is refused by name."""

import json
import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from stoker.errors import ModelError
from stoker.models.formats.lora import read_lora
from stoker.models.hub.digest import lora_digest
from stoker.models.reader import open_checkpoint
from stoker.protocol.request import Adapter, GenerationRequest, LogprobParams
from stoker.runtimes.base import Span
from tests import adapters, oracle
from tests.adapters import linear_shapes, seeded_factors, write_gguf_adapter, write_peft
from tests.checkpoints import write_tiny
from tests.extras import need
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families import tiny
from tests.runtimes.native.families.engines import hybrid_engine, write_hybrid
from tests.runtimes.native.families.gguf_writer import write
from tests.runtimes.native.families.test_gguf import TOKENS, converted, distance

QUERIES = "model.layers.0.self_attn.q_proj"


def adapted(runtime, adapter, tokens=TOKENS[:40]):
    state = runtime.new_state()
    assert runtime.reserve(state, len(tokens))
    return runtime.step([Span(state, tokens, len(tokens), adapter=runtime.load_adapter(read_lora(adapter)))]).copy()


def load_small(path, **options):
    return load(path, device="cpu", context=128, threads=1, kv_memory=32 << 20, **options)


def family_with_adapter(name, folder):
    """Returns a tiny model, an adapter's factors for all that it can adapt, and the logits of the merged weights."""
    base = tiny.write_family(name, folder / "base")
    shapes = {name: shape for name, shape in linear_shapes(base).items() if not re.search(r"\.experts\.|kv_b", name)}
    factors = seeded_factors(shapes, rank=5, gain=0.3)

    def merge(tensors):
        for module, (a, b) in factors.items():
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + b @ a

    merged = load_small(tiny.write_family(name, folder / "merged", edit=merge), weights="bf16")
    return base, factors, forward(merged, TOKENS[:40])


@pytest.mark.parametrize("name", ["phi3", "gemma4", "qwen3_next", "granitemoehybrid", "lfm2", "deepseek_v2"])
def test_an_adapter_gives_the_logits_of_merged_weights(tmp_path, name):
    base, factors, expected = family_with_adapter(name, tmp_path)
    runtime = load_small(base, weights="bf16")
    found = adapted(runtime, write_peft(tmp_path / "adapter", factors))
    assert np.abs(found - expected).mean() < 0.05 * np.abs(forward(runtime, TOKENS[:40]) - expected).mean()


@pytest.mark.parametrize("name", ["smollm3", "qwen3_5", "phi3"])
def test_either_format_of_adapter_fits_either_format_of_model(tmp_path, name):
    folder, factors, _ = family_with_adapter(name, tmp_path)
    files = (
        write_peft(tmp_path / "peft", factors),
        write_gguf_adapter(tmp_path / "a.gguf", tiny.text_config(name), factors),
    )
    for runtime in (load_small(folder, weights="bf16"), load_small(write(tmp_path / "m.gguf", *converted(name)))):
        ours, theirs = (adapted(runtime, file) for file in files)
        np.testing.assert_array_equal(ours, theirs)
        assert distance(ours, adapted(load_small(folder, weights="bf16"), files[0])) < 0.002


def test_a_tied_head_is_adapted_without_the_embedding(tmp_path):
    runtime = load_small(write_tiny(tmp_path / "base", tie_word_embeddings=True), weights="bf16")
    factors = seeded_factors({"lm_head": (203, 64)}, gain=1)
    plain = forward(runtime, [5, 6, 7])
    a, b = factors["lm_head"]
    expected = plain + runtime.hidden_states() @ a.T @ b.T
    np.testing.assert_allclose(adapted(runtime, write_peft(tmp_path / "a", factors), [5, 6, 7]), expected, atol=0.01)


def test_a_gguf_adapter_may_be_quantized(tmp_path):
    base = write_tiny(tmp_path / "base")
    runtime, factors = load_small(base), seeded_factors(linear_shapes(base), rank=32, gain=0.5)
    config = json.loads((base / "config.json").read_text())
    exact, rounded = (
        adapted(runtime, write_gguf_adapter(tmp_path / f"{kind}.gguf", config, factors, kind), [5, 6, 7])
        for kind in ("F32", "Q8_0")
    )
    assert 0 < distance(rounded, exact) < 0.05 < distance(forward(runtime, [5, 6, 7]), exact)


@pytest.mark.parametrize(("weights", "error"), [("bf16", 0.003), ("q8", 0.1)])
def test_the_small_model_agrees_with_peft(small_model_path, tmp_path, weights, error):
    runtime, plain = load_small(small_model_path, weights=weights), np.load(oracle.EXPECTED)
    tokens = plain["small_tokens"].tolist()
    for name, expected in np.load(adapters.EXPECTED).items():
        logits = adapted(runtime, adapters.write_variant(tmp_path / name, small_model_path, name), tokens)[:-1]
        found = logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits.astype(np.float64)).sum(1))
        assert np.abs(found - expected).mean() < error
        assert np.abs(plain["small_logprobs"] - expected).mean() > 0.25


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return load_small(write_tiny(tmp_path_factory.mktemp("base")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, r"use_dora=true \(DoRA\) is not supported"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias="all"'),
        ({"lora_bias": True}, "lora_bias"),
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"next_years_idea": {"on": 1}}, "next_years_idea"),
        ({"r": 8}, "the rank 8, but its tensors have the rank 4"),
        ({"rank_pattern": {"(": 4}}, "no regular expression"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"extra_tensors": {"model.embed_tokens.lora_embedding_A": np.ones((4, 203), "f")}}, "embedding_A"),
        ({"extra_tensors": {"base_model.model.lm_head.lora_A.weight": np.ones((4, 64), "f")}}, "two LoRA factors"),
        ({"extra_tensors": {f"base_model.model.{QUERIES}.lora_B.weight": np.full((64, 4), np.nan, "f")}}, "not finite"),
    ],
)  # fmt: skip
def test_an_unsupported_setting_or_tensor_is_refused(runtime, tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        runtime.load_adapter(read_lora(write_peft(tmp_path, seeded_factors({QUERIES: (64, 64)}), **settings)))


@pytest.mark.parametrize(
    ("shapes", "rank", "message"),
    [
        ({QUERIES: (64, 96)}, 4, r"another model: its .*q_proj has the shape \(64, 96\), not \(64, 64\)"),
        ({"model.layers.0.mlp.experts.0.up_proj": (96, 64)}, 4, "adapts model.layers.0.mlp.experts.0.up_proj"),
        ({"model.layers.2.mlp.up_proj": (96, 64)}, 4, "adapts model.layers.2.mlp.up_proj"),
        ({QUERIES: (64, 64)}, 513, "from 1 to 512"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(runtime, tmp_path, shapes, rank, message):
    with pytest.raises(ModelError, match=message):
        runtime.load_adapter(read_lora(write_peft(tmp_path, seeded_factors(shapes, rank))))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "qwen2"}, "for the architecture qwen2, not llama"),
        ({"general.type": "model"}, "not a LoRA adapter"),
        ({"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
    ],
)
def test_a_gguf_adapter_is_refused_by_its_keys(runtime, tmp_path, keys, message):
    config, factors = {"model_type": "llama", "num_hidden_layers": 2}, seeded_factors({"lm_head": (203, 64)})
    with pytest.raises(ModelError, match=message):
        runtime.load_adapter(read_lora(write_gguf_adapter(tmp_path / "a.gguf", config, factors, **keys)))


def test_untrained_factors_of_other_modules_change_nothing(runtime, tmp_path):
    factors = seeded_factors({QUERIES: (64, 64)})
    untrained = seeded_factors({"model.vision_tower.layers.0.q_proj": (8, 8)}, gain=0)
    first, second = write_peft(tmp_path / "a", factors), write_peft(tmp_path / "b", factors | untrained)
    np.testing.assert_array_equal(adapted(runtime, first, [5, 6]), adapted(runtime, second, [5, 6]))


def test_the_digest_follows_the_weights_and_scales_but_not_the_path(tmp_path):
    def digest(name, seed=0, **settings):
        factors = seeded_factors({QUERIES: (64, 64)}, seed=seed)
        return lora_digest(read_lora(write_peft(tmp_path / name, factors, **settings)))

    first = digest("first")
    assert lora_digest(read_lora(shutil.copytree(tmp_path / "first", tmp_path / "copy"))) == first
    assert digest("dropout", lora_dropout=0.1) == first
    assert len({first, digest("first", seed=1), digest("alpha", lora_alpha=5), digest("rs", use_rslora=True)}) == 4


@pytest.mark.parametrize("alpha", [0.0, 3.0])
def test_llama_cpp_agrees(tmp_path, alpha):
    need("llama_cpp", "llamacpp")
    from llama_cpp import Llama

    factors = seeded_factors(linear_shapes(tiny.write_family("mistral", tmp_path)), gain=0.3)
    config, keys = tiny.text_config("mistral"), {"adapter.lora.alpha": alpha}
    adapter = write_gguf_adapter(tmp_path / "a.gguf", config, factors, **keys)
    model = write(tmp_path / "m.gguf", *converted("mistral"))
    peer = Llama(str(model), lora_path=str(adapter), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS[:40])
    runtime = load_small(model)
    assert distance(adapted(runtime, adapter), peer.scores[:40]) < 0.005
    assert distance(forward(runtime, TOKENS[:40]), peer.scores[:40]) > 0.1


def test_an_mtp_head_drafts_for_an_adapter_without_changing_its_reply(tmp_path):
    base = write_hybrid("qwen3_5", tmp_path / "base")
    folder = write_peft(tmp_path / "adapter", seeded_factors(linear_shapes(base), gain=0.02))
    adapter = Adapter(str(folder), lora_digest(read_lora(folder)))
    replies = []
    for speculate, chosen in [("off", adapter), ("mtp", adapter), ("off", None)]:
        engine = hybrid_engine(base, speculate=speculate)
        asked = GenerationRequest(rid="a", prompt_ids=TOKENS[:40], max_tokens=20, seed=1, ignore_eos=True)
        outputs = engine.add(replace(asked, adapter=chosen, logprobs=LogprobParams()))
        while not engine.idle:
            outputs += engine.step()
        replies.append([score for output in outputs for score in output.scores])
        assert bool(engine.state().drafted_tokens) == (speculate == "mtp")
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("name", ["lm_head.base_layer", "model.embed_tokens"])
def test_saved_whole_weights_must_be_the_models(tmp_path, name):
    base = write_tiny(tmp_path / "base")
    runtime, tensors = load_small(base), open_checkpoint(base).tensors
    embeddings = tensors["model.embed_tokens.weight"]
    own = tensors.get(f"{name.removesuffix('.base_layer')}.weight", embeddings).floats()
    factors = seeded_factors({"lm_head": own.shape})

    def logits(weights):
        folder = write_peft(tmp_path / "saved", factors, {f"base_model.model.{name}.weight": weights})
        return adapted(runtime, folder, [5, 6])

    plain = adapted(runtime, write_peft(tmp_path / "plain", factors), [5, 6])
    np.testing.assert_array_equal(logits(own.astype(np.float16)), plain)
    for changed in (np.concatenate([own, own[:1]]), np.concatenate([own[:-1], own[:1]])):
        with pytest.raises(ModelError, match="differ from this model's"):
            logits(changed)
