"""Measures the word error rates of Stoker and of fp32 transformers on synthetic speech, clean and with noise.

Needs: pip install jiwer piper-tts
"""

import argparse
import hashlib

import stoker
from benchmarks.speech.error_rate import differences, word_error_rate
from benchmarks.speech.recordings import RATE, TEXT, VOICES, read_wav, recordings
from stoker.home import cache_folder


def reference_texts(name, files):
    """Runs Whisper's sequential algorithm for long audio, greedy, with the files as one batch."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = processor([read_wav(file) for file in files], sampling_rate=RATE, return_tensors="pt", **whole)
    tokens = model.generate(**inputs, language="en", task="transcribe", return_timestamps=True, num_beams=1)
    return processor.batch_decode(tokens, skip_special_tokens=True)


def saved_reference_texts(name, files):
    """transformers takes minutes, so each transcript is kept under a hash of the model's name and the audio."""
    digests = {file: hashlib.sha256(name.encode() + file.read_bytes()).hexdigest()[:16] for file in files}
    saved = {file: cache_folder("benchmarks") / f"transcript-{digest}.txt" for file, digest in digests.items()}
    if missing := [file for file in files if not saved[file].exists()]:
        for file, text in zip(missing, reference_texts(name, missing), strict=True):
            saved[file].write_text(text, encoding="utf-8")
    return [saved[file].read_text(encoding="utf-8") for file in files]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-base", "openai/whisper-small"])
    parser.add_argument("--voices", nargs="+", choices=VOICES, default=list(VOICES))
    parser.add_argument("--words", action="store_true", help="show where Stoker's words differ from transformers'")
    arguments = parser.parse_args()
    files = [file for voice in arguments.voices for file in recordings(voice)]
    print("| Model | Recording | Stoker, % | transformers, % | Difference | Segments that Stoker sampled again |")
    for name in arguments.models:
        references = saved_reference_texts(name, files)
        with stoker.load(name) as model:
            for file, reference in zip(files, references, strict=True):
                reply = model.transcribe(file, language="en", seed=0).result()
                text, sampled = reply.text, sum(segment.temperature > 0 for segment in reply.segments)
                ours, theirs = word_error_rate(TEXT, text), word_error_rate(TEXT, reference)
                rates = f"{ours:.1f} | {theirs:.1f} | {ours - theirs:+.1f}"
                print(f"| {name} | {file.stem} | {rates} | {sampled} |", flush=True)
                if arguments.words:
                    print("; ".join(f"{old!r} -> {new!r}" for old, new in differences(reference, text)))


if __name__ == "__main__":
    main()
