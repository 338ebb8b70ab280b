from functools import partial

from tests.checkpoints import write_tiny
from tests.runtimes.contract.subjects import Subject
from tests.runtimes.native.families.oracle import write_variant

NEEDS = "mlx_lm"


def write_quantized(folder, bits=8):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    model, config = quantize_model(*load_model(write_tiny(folder / "source")), group_size=32, bits=bits)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    return folder


SUBJECTS = [
    Subject(name="llama", write=write_tiny, tolerance=1e-4, drift=1e-3),
    Subject(name="quantized", write=write_quantized, tolerance=0.05, drift=1e-3),
    Subject(name="windowed", write=partial(write_variant, "gemma3"), reference="gemma3", tolerance=1e-4, drift=1e-3),
    Subject(name="recurrent", write=partial(write_variant, "qwen3_5"), reference="qwen3_5", tolerance=1e-4, drift=1e-3),
]


def write_small(source, folder):
    return source
