"""How each model family writes its tool calls and its reasoning. A new way is one more value here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numoe_orchestrator.text.tool_calls.calls import Call, JsonObject, NameThenJson, Syntax
from numoe_orchestrator.text.tool_calls.tagged_calls import Tagged

THINKING, THOUGHT = "<think>", "</think>"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


@dataclass(frozen=True)
class Format:
    signs: tuple[str, ...]  # A template of this format has all of these.

    # Written, the calls have `before`, `between` and `after` around them.
    before: str
    syntax: Syntax
    between: str | None  # None if a turn has one call at most
    after: str

    # Read, a call follows any marker. Closers are dropped once there was a marker.
    markers: tuple[str, ...]
    closers: tuple[str, ...] = ()
    cue: str = ""  # starts a call whose marker the model left out

    # In the harmony format, a turn is several messages, each in a channel.
    has_channels: bool = False
    thought: tuple[str, str] | None = None  # around the reasoning, if not THINKING and THOUGHT
    answer_start: str = ""

    # What its templates need.
    call_id: Callable[[str, int], str] | None = None  # from the name, and the count of earlier calls
    writes_own_calls: bool = False  # The template cannot be left to write earlier calls.
    has_one_system: bool = False  # They drop or refuse a system message that is not the first message.
    describes_tools: bool = False  # in the system message, if the template does not
    variables: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)  # by the value of enable_thinking

    def write(self, calls: Sequence[Call], first_index: int = 0) -> str:
        written = (self.syntax.write(call, index) for index, call in enumerate(calls, first_index))
        return self.before + (self.between or "").join(written) + self.after


_TAG, _END_TAG, _GRANITE_TAG = "<tool_call>", "</tool_call>", "<|tool_call|>"

HERMES = Format(
    signs=(_TAG,),
    before=f"{_TAG}\n",
    syntax=JsonObject(),
    between=f"\n{_END_TAG}\n{_TAG}\n",
    after=f"\n{_END_TAG}",
    markers=(_TAG, _GRANITE_TAG),
    closers=(_END_TAG,),
)
GRANITE = Format((_GRANITE_TAG,), f"{_GRANITE_TAG}[", JsonObject(), ", ", "]", HERMES.markers, HERMES.closers)
MISTRAL = Format(
    signs=("[TOOL_CALLS]",),
    before="[TOOL_CALLS][",
    syntax=JsonObject(),
    between=", ",
    after="]",
    markers=("[TOOL_CALLS]",),
    call_id=lambda _, index: f"call{index:05}",  # Its templates refuse all but nine letters and digits.
)
MISTRAL_ARGS = replace(
    MISTRAL,
    signs=("[TOOL_CALLS]", "[ARGS]"),
    before="[TOOL_CALLS]",
    syntax=NameThenJson("", "[ARGS]", id_tag="[CALL_ID]"),
    between="[TOOL_CALLS]",
    after="",
)
LLAMA = Format(
    signs=("<|start_header_id|>ipython",),
    before="<|python_tag|>",
    syntax=JsonObject("parameters"),
    between=None,
    after="",
    markers=("<|python_tag|>",),
)
QWEN_XML = Format(
    signs=("<function=", "<parameter="),
    before=HERMES.before,
    syntax=Tagged("<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>"),
    between=HERMES.between,
    after=HERMES.after,
    markers=(_TAG,),
    closers=(_END_TAG,),
    cue="<function=",
    has_one_system=True,
)
GLM = Format(
    signs=("<arg_key>",),
    before=_TAG,
    syntax=Tagged("", "\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", _END_TAG),
    between=f"\n{_TAG}",
    after="",
    markers=(_TAG,),
    closers=(_END_TAG,),
)
KIMI = Format(
    signs=("<|im_middle|>",),
    before="<|tool_calls_section_begin|><|tool_call_begin|>",
    syntax=NameThenJson("functions.", "<|tool_call_argument_begin|>", is_numbered=True),
    between="<|tool_call_end|><|tool_call_begin|>",
    after="<|tool_call_end|><|tool_calls_section_end|>",
    markers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    call_id=lambda name, index: f"functions.{name}:{index}",  # An id is all that names the tool.
)

_CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V3 = Format(
    signs=(_SEPARATOR, "```json"),
    before=_CALLS + _CALL,
    syntax=NameThenJson(f"function{_SEPARATOR}", "\n```json\n"),
    between=f"\n```{_END_CALL}\n{_CALL}",
    after=f"\n```{_END_CALL}{_END_CALLS}",
    markers=(_CALLS, _CALL),
    closers=(f"```{_END_CALL}", _END_CALL, _END_CALLS),
    writes_own_calls=True,  # Some drop a call that has text beside it, or the end of the turn.
    describes_tools=True,
)
DEEPSEEK_V31 = Format(
    signs=(_SEPARATOR,),
    before=_CALLS + _CALL,
    syntax=NameThenJson("", _SEPARATOR),
    between=_END_CALL + _CALL,
    after=_END_CALL + _END_CALLS,
    markers=(_CALLS, _CALL),
    closers=(_END_CALL, _END_CALLS),
    writes_own_calls=True,
    describes_tools=True,
    variables={True: {"thinking": True}, False: {"thinking": False}},
)
HARMONY = Format(
    signs=(CHANNEL, MESSAGE),
    before=f"{CHANNEL}commentary to=",
    syntax=NameThenJson("functions.", f" {CONSTRAIN}json{MESSAGE}"),
    between=None,
    after="",
    markers=(),
    has_channels=True,
    has_one_system=True,
    thought=(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant"),
    answer_start=f"{CHANNEL}final{MESSAGE}",
    variables={False: {"reasoning_effort": "low"}},  # It cannot be switched off.
)

# The more telling signs come first.
FORMATS = (HARMONY, GLM, QWEN_XML, KIMI, DEEPSEEK_V3, DEEPSEEK_V31, MISTRAL_ARGS, MISTRAL, LLAMA, HERMES, GRANITE)


def format_of(template: str) -> Format:
    return next((each for each in FORMATS if all(sign in template for sign in each.signs)), HERMES)
