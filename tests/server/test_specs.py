"""Choosing models, their settings and their memory, with no engine."""

import json
import math
import re

import pytest

from stoker.api.keep_alive import parse_keep_alive
from stoker.errors import EngineError, RequestError, StokerError
from stoker.models.footprint import Footprint, estimate
from stoker.models.offload import Offload
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.server.config import read_config
from stoker.server.models.catalog import Catalog
from stoker.server.models.memory import MemoryEstimate, choose_kv_memory
from stoker.server.models.specs import ServeArgs, resolve_specs
from tests.checkpoints import write_gguf, write_tiny
from tests.runtimes.contract.onnx_exports import write_export

GIB = 1 << 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specs")
    for name in ("a", "b"):
        write_tiny(folder / name)
    return folder


def specs_for(folder, text, *models, encoding="utf-8", **flags):
    (file := folder / "stoker.toml").write_bytes(text.encode(encoding))
    return resolve_specs(ServeArgs(models, EngineOptions(**flags), config=read_config(file)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_overrides_the_flags_for_its_model(folder, encoding):
    text = '[models."é"]\r\nmodel = "a"\r\nkv_memory = "1G"\r\nkeep_alive = "1h"\r\n[models.b]\r\ncontext = 64\r\n'
    a, b = specs_for(folder, text, "é", str(folder / "b"), encoding=encoding, context=32)
    assert a.model == ("é", folder / "a", None)
    assert (a.options, a.keep_alive) == (EngineOptions(context=32, kv_memory=GIB), 3600)
    assert (b.model.name, b.options.context, b.keep_alive, b.at_start) == ("b", 64, 300, False)


def test_a_single_model_loads_at_the_start_and_stays(folder):
    (single,) = specs_for(folder, "", str(folder / "a"))
    assert (single.at_start, single.keep_alive) == (True, math.inf)
    with pytest.raises(StokerError, match="--listen needs exactly one model"):
        specs_for(folder, "", str(folder / "a"), str(folder / "b"), listen="tcp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models.a]\ncontxt = 1", "models.a.contxt is not a known key; did you mean context?"),
        ("[model.a]", "model is not a known key; did you mean models?"),
        ("[models.a2.5]", "models.a2.5 is not a known key; a name with a dot needs quotes"),
        ("[[models]]", "models must be a table"),
        ('[models.a]\ncontext = "big"', "models.a.context: "),
        ('[models."x/y"]\nruntime = "gpu"', 'models."x/y".runtime: '),
        ('[models.a]\nkv_memory = "lots"', "models.a.kv_memory: "),
        ("[models.a]\nsampling.top_p = 2", "models.a.sampling.top_p: "),
        ("[models.a]\nsampling.n = 2", "models.a.sampling.n is not a known key"),
        ("[models.a]\nkeep_alive = true", "models.a.keep_alive: "),
        ('[models.a]\nchat_template = "no.jinja"', "models.a.chat_template: "),
        ('[models.a]\nmodel = "no.gguf"', "models.a.model: "),
        ('[models.a]\naliases = "x"', "models.a.aliases: "),
        ('[models.a]\nmodel = "a"\naliases = ["a"]', "models.a.aliases: 'a' already names a model"),
        ("[models.a]\ncontext =", "line 2"),
    ],
)
def test_a_mistake_is_named_with_its_key(folder, text, words):
    with pytest.raises(StokerError, match=rf"stoker\.toml.*{re.escape(words)}"):
        specs_for(folder, f"{text}\n", "a")


def test_durations():
    good = {"1h30m": 5400, "1.5s": 1.5, "300ms": 0.3, "90": 90, 90: 90, "0": 0, "-0s": 0, None: None}
    good |= dict.fromkeys((-1, "-1", "-1m", 10**400, math.inf), math.inf)
    assert {value: parse_keep_alive(value) for value in good} == good
    for bad in ("", "m", "1d", "1m5", "nan", math.nan, True, [1]):
        with pytest.raises(RequestError, match="keep_alive"):
            parse_keep_alive(bad)


def test_any_name_selects_the_only_model_for_a_task(folder, tmp_path):
    embedder = write_tiny(tmp_path / "embedder")
    (embedder / "modules.json").write_text(json.dumps([{"type": "Transformer"}, {"type": "Pooling", "path": "p"}]))
    (embedder / "p").mkdir()
    (embedder / "p" / "config.json").write_text('{"pooling_mode": "mean"}')
    catalog = Catalog(specs_for(folder, "", str(embedder), str(folder / "a")))
    catalog.open()
    models = catalog.lease()
    assert (models.describe("any").name, models.describe("any", "embed").name) == ("a", "embedder")
    catalog.loader.close()


def test_the_estimate_for_a_real_model(small_model_path):
    footprint = estimate(open_checkpoint(small_model_path), EngineOptions())
    assert footprint.weights == pytest.approx(134.5e6 * 34 / 32, rel=0.01)
    head_bytes = 2 * 64 + 3 * 4 + 2 * 64 // 32  # a key, a value, three floats and a share of the block's first key
    assert footprint[1:] == (30 * 3 * head_bytes, 0, 8192, False, 49_152, 0)


def test_a_flag_for_one_format_leaves_the_other_models_alone(folder):
    models = [folder / "a", write_gguf(folder / "a", folder / "c.gguf"), write_export("optimum", folder / "d")]
    specs = specs_for(folder, "", *map(str, models), weights="q4", kv_bits=8, gpu_layers=3, providers=("cpu",))
    assert [entry.options for entry in specs] == [
        EngineOptions(weights="q4", kv_bits=8),
        EngineOptions(kv_bits=8, gpu_layers=3),
        EngineOptions(providers=("cpu",)),
    ]


@pytest.mark.parametrize("others", [0, 1])
def test_a_runtime_that_commits_its_kv_gets_a_modest_share(others):
    def share(preallocates_kv, **options):
        needs = MemoryEstimate("a", Footprint(GIB, 32 << 10, 0, 131_072, preallocates_kv), EngineOptions(**options))
        return choose_kv_memory(needs, [needs] * (1 + others), 64 * GIB)

    assert share(True) == GIB < share(False) / 10
    assert share(True, context=131_072) > 4 * GIB


def test_each_engine_is_charged_for_its_vocabulary():
    needs = MemoryEstimate("a", Footprint(GIB, 32 << 10, 0, 4096, vocab_size=262_144), EngineOptions(engines=2))
    with pytest.raises(EngineError, match=r"736\.0 MiB to run"):
        choose_kv_memory(needs, [needs], GIB * 3 // 2)


@pytest.mark.parametrize("engines", [1, 2])
def test_models_that_can_fit_together_leave_each_other_room(engines):
    options = EngineOptions(engines=engines)
    estimates = [MemoryEstimate(str(size), Footprint(size * GIB, 32 << 10, 0, 131_072), options) for size in (2, 4, 8)]
    shares = [choose_kv_memory(needs, estimates, 24 * GIB) for needs in estimates]
    assert sum(map(MemoryEstimate.total, estimates, shares)) < 24 * GIB
    assert min(shares) > 16_384 * (32 << 10)
    with pytest.raises(EngineError, match=r"8\.0 GiB of weights.* but 8\.0 GiB is available"):
        choose_kv_memory(estimates[2], estimates, 8 * GIB)


def test_what_is_on_a_gpu_takes_no_main_memory():
    needs = MemoryEstimate("a", Footprint(20 * GIB, 128 << 10, 0, 131_072, preallocates_kv=True), EngineOptions())
    with pytest.raises(EngineError, match=r"20\.0 GiB of weights"):
        choose_kv_memory(needs, [needs], 12 * GIB)

    def on_gpu(weights, kv_share, kv_room):
        return needs._replace(offload=Offload(weights * GIB, kv_share, kv_room * GIB, has_own_memory=weights > 0))

    whole, split, unified, too_little = on_gpu(19, 1, 3), on_gpu(12, 0.5, 2), on_gpu(0, 0, 1), on_gpu(6, 0.25, 2)
    assert [choose_kv_memory(one, [one], 12 * GIB) for one in (whole, split)] == [3 * GIB, 2 * GIB]
    totals = [one.total(2 * GIB) - one.overhead for one in (whole, split, unified)]
    assert totals == [GIB, 9 * GIB, 22 * GIB]
    assert [one.lacks_gpu_memory for one in (whole, split, unified)] == [False, True, False]
    with pytest.raises(EngineError, match=r"in addition to 6\.0 GiB on the GPU \(14\.0 GiB of weights"):
        choose_kv_memory(too_little, [too_little], 12 * GIB)
