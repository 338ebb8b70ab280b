"""The libraries' own decode loops, without Stoker.

Each loads a model and returns `decode(prompt, count)`: the greedy tokens/s of `count` tokens after the first.
"""

import json
import os
import time


def _speed(tokens, count):
    next(tokens)
    started = time.perf_counter()
    for _ in range(count):
        next(tokens)
    return count / (time.perf_counter() - started)


def onnx_loop(path, threads):
    """Needs onnxruntime-genai, and a folder that its model builder wrote."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config = genai.Config(str(path))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def tokens(prompt, count):
        params, length = genai.GeneratorParams(model), len(prompt) + count + 1
        params.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, params)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return lambda prompt, count: _speed(tokens(prompt, count), count)


def mlx_loop(path, threads):
    """MLX has no setting for its threads."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model, _ = load_model(path)

    def decode(prompt, count):
        speed = _speed(generate_step(mx.array(prompt), model, max_tokens=count + 1), count)
        mx.synchronize()  # it computes one token ahead, which must not run into the next measurement
        return speed

    return decode


LOOPS = {"onnx": onnx_loop, "mlx": mlx_loop}
