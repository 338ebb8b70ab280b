"""Measures a server's peak memory beyond its weights while it transcribes an upload. Linux only.

Needs: pip install openai piper-tts
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from openai import DefaultHttpxClient, OpenAI

from benchmarks.served import Served
from benchmarks.speech.recordings import RATE, read_wav, recordings, write_wav


def peak_bytes(process):
    """Returns the most resident memory that the process has ever had, with its code and mapped files."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def measure(name, file):
    """Returns the bytes of the packed weights, and the peaks of the frontend and of the engine."""
    with Served(name) as server:
        direct = DefaultHttpxClient(trust_env=False)
        with OpenAI(base_url=server.url, api_key="none", http_client=direct, timeout=None, max_retries=0) as client:
            client.audio.transcriptions.create(model=name, file=file, language="en")
        frontend, engine = server.processes
        weights = sum(area.size for area in engine.memory_maps() if area.path.endswith(".pack"))
        return weights, peak_bytes(frontend), peak_bytes(engine)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-base", "openai/whisper-small"])
    parser.add_argument("--minutes", type=float, default=5, help="the five minutes of speech repeat to fill these")
    arguments = parser.parse_args()
    speech = read_wav(recordings("piper")[0])
    print("| Model | Minutes | Weights, MB | Frontend's peak | Engine's peak | Their sum beyond the weights |")
    with tempfile.TemporaryDirectory() as folder:
        write_wav(file := Path(folder) / "speech.wav", np.resize(speech, round(arguments.minutes * 60 * RATE)))
        for name in arguments.models:
            with Served(name):  # Only a model's first start packs its weights.
                pass
            weights, frontend, engine = (size / 1e6 for size in measure(name, file))
            sizes = " | ".join(f"{size:.0f}" for size in (weights, frontend, engine, frontend + engine - weights))
            print(f"| {name} | {arguments.minutes:g} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
