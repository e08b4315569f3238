"""Request fields that change the answer on some other server, or on another of these APIs.

An API that does not obey one refuses it by name, unless its value asks for nothing. Any other unknown field passes.
"""

from collections.abc import Collection, Mapping
from typing import Any

from numoe.errors import InputError

# These ask for nothing when they are false, zero or empty.
_OFF_BY_DEFAULT = """
    grammar grammar_lazy grammar_triggers regex ebnf structural_tag guided_regex guided_choice guided_grammar
    guided_whitespace_pattern structured_outputs allowed_token_ids bad_words banned_strings banned_tokens
    custom_token_bans logits_processors custom_logit_processor stop_regex
    lora lora_path lora_request adapter_id
    min_tokens min_new_tokens min_length n_indent time_limit max_time
    top_a xtc_probability dry_multiplier mirostat mirostat_mode dynatemp_range dynamic_temperature smoothing_factor
    epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha use_beam_search negative_prompt token_healing
    echo suffix input_prefix input_suffix input_extra system_prompt chat_template documents prompt_embeds image_data
    include_stop_str_in_output no_stop_trim n_probs prompt_logprobs post_sampling_probs
    functions web_search_options mcp_servers audio background previous_response_id conversation
    prompt messages input instructions system tools stop stop_sequences logit_bias logprobs top_logprobs
    continue_final_message
""".split()  # noqa: SIM905

# These ask for nothing at one of these values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "num_beams", "num_return_sequences"), (0, 1)),
    **dict.fromkeys(("typical_p", "typ_p", "typical", "tfs_z", "tfs"), (0, 1)),
    **dict.fromkeys(("rep_pen", "length_penalty", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(
        ("top_n_sigma", "nsigma", "adaptive_target", "t_max_predict_ms", "truncate_prompt_tokens"), (-1, 0)
    ),
    "min_keep": (0, 1),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "do_sample", "parallel_tool_calls"), (True,)),
    "tool_choice": ("", "auto", "none"),
    "function_call": ("", "none"),
    "response_format": ({}, {"type": "text"}),
    "modalities": ([], ["text"]),
    "reasoning_format": ("auto", "deepseek"),
}

_SAMPLER_ORDER = ["top_k", "top_p", "min_p", "temperature"]
_ADVICE = {
    "grammar": "Give a JSON Schema instead.",
    "functions": "Use tools instead.",
    "function_call": "Use tool_choice instead.",
    "previous_response_id": "numoe stores no responses, so send the whole conversation as input.",
    "conversation": "numoe stores no responses, so send the whole conversation as input.",
    "echo": "To score a text, call Score over gRPC.",
}


def refuse_unobeyed(fields: Mapping[str, Any], obeyed: Collection[str]) -> None:
    names = [name for name, value in fields.items() if name not in obeyed and _changes_the_answer(name, value)]
    if names:
        advice = dict.fromkeys(_ADVICE.get(name, "Leave it out.") for name in names)
        raise InputError(f"numoe does not implement {', '.join(names)} on this path. {' '.join(advice)}")


def _changes_the_answer(name: str, value: Any) -> bool:
    if value is None:
        return False
    if name == "samplers":
        # Samplers that numoe lacks do nothing until their own fields switch them on.
        return not isinstance(value, list) or [each for each in value if each in _SAMPLER_ORDER] != _SAMPLER_ORDER
    if name in _NEUTRAL_VALUES:
        return value not in _NEUTRAL_VALUES[name]
    return name in _OFF_BY_DEFAULT and bool(value)
