"""The fields of vLLM, SGLang and llama.cpp that ask for another answer than Stoker would give.

A warning would be too weak for these, so each route that generates text refuses those that it does not declare. Each
field maps to the values that turn it off, which are accepted.
"""

from typing import Any

ADAPTER_FIELDS: dict[str, Any] = dict.fromkeys(
    ("lora", "lora_request", "lora_path", "lora_name", "prompt_adapter_request"), ("", [])
)
PEER_FIELDS: dict[str, Any] = {
    **ADAPTER_FIELDS,
    # Another prompt.
    **dict.fromkeys(("documents", "image_data", "audio_data", "video_data"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "multi_modal_data", "session_params"), ({},)),
    **dict.fromkeys(("prompt_embeds", "truncate_prompt_tokens"), ()),
    "chat_template": ("",),
    "continue_final_message": (False,),
    # Other tokens.
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "ebnf"), ()),
    **dict.fromkeys(("structured_outputs", "logit_bias"), ({},)),
    **dict.fromkeys(("json_schema", "regex", "grammar"), ("",)),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("mirostat", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("logits_processors", "grammar_triggers"), ([],)),
    **dict.fromkeys(("use_beam_search", "grammar_lazy", "watermarking"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "structural_tag", "guided_whitespace_pattern"), ()),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "vllm_xargs": ({},),
    # Another end of the text.
    "stop_regex": ("", []),
    "stop_token_ids": ([],),
    "min_tokens": (0,),
    "repetition_detection": ({},),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "ignore_eos"), (False,)),
    "skip_special_tokens": (True,),
    # Other logprobs.
    **dict.fromkeys(("post_sampling_probs", "return_tokens_as_token_ids"), (False,)),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
}
