"""Each entry makes a `Target`, given an empty folder."""

from tests.fuzz import audio_files, caches, model_files, tool_calls, wire_frames

TARGETS = {
    "gguf": model_files.gguf_header,
    "gguf_keys": model_files.gguf_keys,
    "safetensors": model_files.safetensors_header,
    "config": model_files.config_files,
    "adapter": model_files.adapter_files,
    "pack": caches.packed_weights,
    "kv_block": caches.kv_block,
    "kv_transfer": caches.kv_transfer,
    "wire_input": wire_frames.engine_input,
    "wire_output": wire_frames.engine_output,
    "tool_calls": tool_calls.reply,
    "audio": audio_files.audio_file,
}
