"""Times Stoker and faster-whisper at int8 on five minutes of synthetic speech, from the file to the text.

Needs: pip install faster-whisper jiwer piper-tts
"""

import argparse
import time
from functools import partial
from statistics import median

from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel

import stoker
from benchmarks.speech.error_rate import word_error_rate
from benchmarks.speech.recordings import RATE, TEXT, folder, read_wav, recordings, write_wav
from stoker.hardware import default_threads
from stoker.home import cache_folder

GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}


def converted(name):
    """Returns the folder of the model's int8 conversion for CTranslate2."""
    path = cache_folder("benchmarks") / f"{name.replace('/', '--')}-int8"
    if not (path / "tokenizer.json").exists():
        converter = TransformersConverter(name, copy_files=["preprocessor_config.json", "tokenizer.json"])
        converter.convert(str(path), quantization="int8", force=True)
    return str(path)


def stoker_text(model, file):
    return model.transcribe(file, language="en", seed=0, cache_salt=str(time.time())).result().text


def peer_text(peer, file, **settings):
    segments, _ = peer.transcribe(str(file), **GREEDY, **settings)
    return "".join(segment.text for segment in segments)


def peers(name, threads, batch_sizes):
    peer = WhisperModel(converted(name), device="cpu", compute_type="int8", cpu_threads=threads)
    batched = partial(peer_text, BatchedInferencePipeline(peer))
    return {"faster-whisper": partial(peer_text, peer)} | {
        f"faster-whisper, batches of {size}": partial(batched, batch_size=size) for size in batch_sizes
    }


def compare(name, engines, file, repeats):
    """The engines alternate, so that a change in the machine's speed affects them alike."""
    write_wav(warm_up := folder() / "warm-up.wav", read_wav(file)[: 5 * RATE])
    for transcribe in engines.values():
        transcribe(warm_up)
    seconds, texts = {engine: [] for engine in engines}, {}
    for _ in range(repeats):
        for engine, transcribe in engines.items():
            time.sleep(0.2)  # lets the last engine's threads stop spinning
            started = time.perf_counter()
            texts[engine] = transcribe(file)
            seconds[engine].append(time.perf_counter() - started)
    for engine, times in seconds.items():
        ratio, errors = median(times) / median(seconds["Stoker"]), word_error_rate(TEXT, texts[engine])
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {engine} | {median(times):.2f} | {spread} | {ratio:.2f} | {errors:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-base", "openai/whisper-small"])
    parser.add_argument("--batch-sizes", nargs="*", type=int, default=[4, 8], help="of the peer's pipeline")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    file, _ = recordings("piper")
    print(f"{len(read_wav(file)) / RATE:.0f} s of speech, on {arguments.threads} threads")
    print("| Model | Engine | Median, s | Range, s | Stoker's speed-up | Word error rate, % |")
    for name in arguments.models:
        with stoker.load(name, threads=arguments.threads) as model:
            others = peers(name, arguments.threads, arguments.batch_sizes)
            compare(name, {"Stoker": partial(stoker_text, model)} | others, file, arguments.repeats)


if __name__ == "__main__":
    main()
