"""Request fields that change the reply on some other server, or on another of these APIs.

An API that does not obey such a field refuses it by name, unless its value asks for nothing. Any other unknown field
passes.
"""

from collections.abc import Collection, Mapping
from typing import Any

from numoe.errors import InputError

# These ask for nothing when they are false, zero or empty.
_OFF_BY_DEFAULT = """
    grammar_lazy grammar_triggers regex ebnf structural_tag guided_regex guided_choice guided_grammar
    guided_whitespace_pattern structured_outputs allowed_token_ids bad_words banned_strings banned_tokens
    custom_token_bans logits_processors custom_logit_processor stop_regex
    lora lora_path lora_request adapter_id
    min_tokens min_new_tokens min_length n_indent time_limit max_time
    top_a mirostat_mode dynatemp_range dynamic_temperature smoothing_factor
    epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha use_beam_search negative_prompt token_healing
    echo suffix input_prefix input_suffix input_extra system_prompt chat_template documents prompt_embeds image_data
    include_stop_str_in_output no_stop_trim n_probs prompt_logprobs post_sampling_probs
    functions web_search_options mcp_servers audio background previous_response_id conversation
    prompt messages input instructions system tools stop stop_sequences logit_bias logprobs top_logprobs
    continue_final_message
""".split()  # noqa: SIM905

# These ask for nothing at one of these values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (0, 1),
    "n_cmpl": (0, 1),
    "best_of": (0, 1),
    "num_beams": (0, 1),
    "num_return_sequences": (0, 1),
    "typical": (0, 1),
    "tfs_z": (0, 1),
    "tfs": (0, 1),
    "min_keep": (0, 1),
    "rep_pen": (1,),
    "length_penalty": (1,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "nsigma": (-1, 0),
    "adaptive_target": (-1, 0),
    "t_max_predict_ms": (-1, 0),
    "truncate_prompt_tokens": (-1, 0),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "do_sample": (True,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("", "auto", "none"),
    "function_call": ("", "none"),
    "response_format": ({}, {"type": "text"}),
    "modalities": ([], ["text"]),
}

_ADVICE = {
    "lora": "Adapters are merged at start-up, with --lora, and apply to every request.",
    "functions": "Use tools instead.",
    "function_call": "Use tool_choice instead.",
    "previous_response_id": "numoe stores no responses, so send the whole conversation as input.",
    "conversation": "numoe stores no responses, so send the whole conversation as input.",
    "echo": "To score a text, use /v1/completions.",
    "suffix": "To fill in the middle, use /infill.",
}


def refuse_unobeyed(fields: Mapping[str, Any], obeyed: Collection[str]) -> None:
    refused = [name for name, value in fields.items() if name not in obeyed and _changes_the_reply(name, value)]
    if not refused:
        return
    distinct_advice = dict.fromkeys(_ADVICE.get(name, "Leave it out.") for name in refused)
    raise InputError(f"numoe does not implement {', '.join(refused)} on this path. {' '.join(distinct_advice)}")


def _changes_the_reply(name: str, value: Any) -> bool:
    if value is None:
        return False
    if name in _NEUTRAL_VALUES:
        return value not in _NEUTRAL_VALUES[name]
    return name in _OFF_BY_DEFAULT and bool(value)
