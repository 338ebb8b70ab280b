"""One wire message of each kind. Neighbouring fields hold different values, so that a change of order shows."""

from pathlib import Path

import numpy as np
from msgspec import msgpack

from stoker import wire
from stoker.wire import control

RECORDED = Path(__file__).parent / "messages.json"

_SMALL = wire.Tensor.of(np.arange(4, dtype=np.float32).reshape(2, 2))
_LARGE = wire.Tensor.of(np.arange(256, dtype=np.uint8))  # This is the smallest size that gets a frame of its own.
# fmt: off
_SAMPLING = wire.SamplingParams(
    max_new_tokens=1, stop=["a"], stop_token_ids=[2], temperature=0.3, top_p=0.4, top_k=5, min_p=0.06,
    frequency_penalty=0.7, presence_penalty=0.8, repetition_penalty=0.9, min_new_tokens=10, json_schema="{}", regex="b",
    ebnf="c", structural_tag="d", ignore_eos=True, skip_special_tokens=False, spaces_between_special_tokens=True,
    no_stop_trim=False, thinking_budget=11, custom_params={"priority": "agent"}, stream_interval=12,
    logit_bias={"13": 1.4}, seed=2**64 - 1, logprobs=15, n=16, stop_strs="e", stop_str_max_len=17, is_normalized=True,
)
_IMAGE = wire.MediaItem(
    modality=1, hash=2, pad_value=3, offsets=[(4, 5)], feature=_LARGE, feature_shm={"f": 6},
    model_specific_data={"g": _SMALL}, encoded=_SMALL, encode_handshake={"h": 7},
)
_REQUEST = wire.GenerateRequest(
    rid="r", http_worker_ipc="i", input_text="t", input_ids=[1, 2], sampling_params=_SAMPLING, return_logprob=True,
    logprob_start_len=3, top_logprobs_num=4, token_ids_logprob=[5], stream=True, input_embeds=[[0.5]],
    session_params=wire.SessionParams(id="s", rid="p", offset=6, replace=True), custom_logit_processor="l",
    return_hidden_states=True, created_time=7.5, bootstrap_host="h", bootstrap_port=8, bootstrap_room=9,
    input_multi_ids=[[10]], input_extra_infos=[{"x": 11}], input_ids_unpadded=[12], validation_error="v",
    multimodal_inputs=wire.MultimodalInputs(
        mm_items=[_IMAGE], im_token_id=13, video_token_id=14, mrope_positions=_SMALL, mrope_position_delta_scalar=15
    ),
    data_parallel_rank=16,
)
_ROW = wire.Row(
    rid="r", token_ids=[1], finish_reason="stop", prompt_tokens=2, completion_tokens=3, cached_tokens=4,
    logprobs=[-0.5], logprob_ids=[6], finish_details={"type": "stop", "matched": 7}, verify_rounds=8,
    mean_accepted=0.9, prompt_logprobs=[None, -1.0], prompt_logprob_ids=[11, 12], prompt_top_logprobs=[None, [-1.3]],
    prompt_top_ids=[None, [14]], top_logprobs=[[-1.5]], top_ids=[[16]],
)
_LOAD = wire.Load(engine_index=17, num_running=18, num_waiting=19, kv_active_pages=20, kv_total_pages=21)
_REGISTRATION = {
    "max_model_len": 1, "num_gpu_blocks": 2, "prefix_granularity": 3, "max_num_seqs": 4, "instance_id": "i",
    "capabilities": {"request_types": ["ADD"], "max_top_logprobs": 5},
    "stoker": {"runtime": "native", "features": ["generate"], "role": "prefill", "bootstrap_port": 6},
}
# fmt: on

INPUTS = {
    "generate": _REQUEST,
    "generate with defaults": wire.GenerateRequest(sampling_params=wire.SamplingParams()),
    "abort": wire.Abort(["a", "b"]),
    "get state": control.GetState(rid="c"),
    "set state": control.SetState(server_args={"forget": {"token_ids": [1]}}),
    "flush": control.Flush(),
    "pause": control.Pause(mode="keep"),
    "resume": control.Resume(),
    "is paused": control.IsPaused(),
    "release memory": control.ReleaseMemory(tags=["kv_cache"]),
    "resume memory": control.ResumeMemory(tags=["weights"]),
    "is sleeping": control.IsSleeping(),
}
OUTPUTS = {
    "batch": wire.to_batch([_ROW, wire.Row(rid="s")], _LOAD),
    "state": control.StateReply(rid="c", internal_state={"preemptions": 1}),
    "set state reply": control.SetStateReply(updated=True, server_args={}),
    "flush reply": control.FlushReply(success=True),
    "pause reply": control.PauseReply(success=False, message="m"),
    "resume reply": control.ResumeReply(success=True),
    "is paused reply": control.IsPausedReply(is_paused=True),
    "release memory reply": control.ReleaseMemoryReply(),
    "resume memory reply": control.ResumeMemoryReply(),
    "is sleeping reply": control.IsSleepingReply(is_sleeping=False),
}
MAPS = {
    "greeting": wire.Greeting("HELLO"),
    "init": wire.Init(wire.Addresses(["ipc://in"], ["ipc://out"])),
    "registration": msgpack.decode(msgpack.encode(_REGISTRATION), type=wire.Registration),
    "engine state": control.EngineState(running={"agent": 1}, kv_total_pages=2),
    "forget": control.Forget([1], 2, "salt", [(3, 4, 5)]),
}


def encode_all():
    """Returns each message's frames in hexadecimal."""
    frames = {name: wire.encode_input(message) for name, message in INPUTS.items()}
    frames |= {name: [wire.encode_output(message)] for name, message in OUTPUTS.items()}
    frames |= {name: [msgpack.encode(message)] for name, message in MAPS.items()}
    frames["engine dead"] = [wire.ENGINE_DEAD]
    return {name: [frame.hex() for frame in parts] for name, parts in frames.items()}
