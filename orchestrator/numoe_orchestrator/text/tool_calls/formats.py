"""How each model family writes its tool calls and its reasoning. A new format is one more value here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numoe_orchestrator.text.tool_calls.calls import Call, JsonObject, NameThenJson, Syntax
from numoe_orchestrator.text.tool_calls.gemma_calls import GemmaSyntax
from numoe_orchestrator.text.tool_calls.gemma_values import QUOTE
from numoe_orchestrator.text.tool_calls.tagged_calls import Tagged

# These are the control tokens of gpt-oss's harmony format.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"


class ReasoningTags(NamedTuple):
    start: str
    end: str


THINK_TAGS = ReasoningTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ReasoningTags("[THINK]", "[/THINK]")


@dataclass(frozen=True, kw_only=True)
class Format:
    signs: tuple[str, ...]  # A chat template of this format holds all of these texts.

    # When calls are written, they have `before`, `between` and `after` around them.
    before: str
    syntax: Syntax
    between: str | None  # This is None if a turn has one call at most.
    after: str

    # When a reply is read, a call follows any of the markers. Closers are dropped once there has been a marker.
    markers: tuple[str, ...]
    closers: tuple[str, ...] = ()
    cue: str = ""  # This starts a call whose marker the model left out.

    # In the harmony format, a turn is several messages, each in a channel.
    has_channels: bool = False
    reasoning_tags: ReasoningTags = THINK_TAGS
    answer_start: str = ""

    # The rest says what the format's templates need.
    call_id: Callable[[str, int], str] | None = None  # It takes the tool's name, and the count of earlier calls.
    writes_own_calls: bool = False  # The template cannot be trusted to write earlier calls.
    has_one_system: bool = False  # The template drops or refuses a system message that is not the first message.
    ends_turn_at_text: bool = False  # Where calls have text beside them, the template ends the turn after the results.
    describes_tools: bool = False  # If the template takes no tools, the system message describes them.
    # For each value of enable_thinking, these are the template's own variables that mean the same.
    thinking_variables: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)

    def write(self, calls: Sequence[Call], first_index: int = 0) -> str:
        """`first_index` is the count of the conversation's earlier calls."""
        written = [self.syntax.write(call, index) for index, call in enumerate(calls, first_index)]
        separator = self.between or ""
        return self.before + separator.join(written) + self.after


def _mistral_call_id(name: str, index: int) -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    return f"call{index:05}"


def _kimi_call_id(name: str, index: int) -> str:
    """In Kimi's templates, the id is all that names the tool."""
    return f"functions.{name}:{index}"


def _deepseek_token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _dsml_format(list_name: str, gap: str = "") -> Format:
    """DeepSeek's versions differ in the name of the tag around all calls, and in the `gap` before each tag's name."""
    mark = "\uff5cDSML\uff5c"
    opener = f"<{mark}{gap}"
    closer = f"</{mark}{gap}"
    list_start = f"{opener}{list_name}>"
    list_end = f"{closer}{list_name}>"
    call_start = f'{opener}invoke name="'
    return Format(
        signs=(mark, f"{gap}{list_name}>"),  # Templates join the mark to a tag's name only when they render.
        before=f"{list_start}\n",
        syntax=Tagged(
            start=call_start,
            after_name='">\n',
            before_key=f'{opener}parameter name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            after_value=f"{closer}parameter>\n",
            end=f"{closer}invoke>",
        ),
        between="\n",
        after=f"\n{list_end}",
        markers=(f"\n\n{list_start}", list_start),  # The empty line before the calls is only layout.
        closers=(list_end,),
        cue=call_start,
        thinking_variables=_DEEPSEEK_THINKING,
    )


_DEEPSEEK_THINKING = {True: {"thinking": True}, False: {"thinking": False}}
_TAG = "<tool_call>"
_END_TAG = "</tool_call>"
_GRANITE_TAG = "<|tool_call|>"

HERMES = Format(
    signs=(_TAG,),
    before=f"{_TAG}\n",
    syntax=JsonObject(),
    between=f"\n{_END_TAG}\n{_TAG}\n",
    after=f"\n{_END_TAG}",
    markers=(_TAG, _GRANITE_TAG),
    closers=(_END_TAG,),
)
GRANITE = Format(
    signs=(_GRANITE_TAG,),
    before=f"{_GRANITE_TAG}[",
    syntax=JsonObject(),
    between=", ",
    after="]",
    markers=HERMES.markers,
    closers=HERMES.closers,
)
MISTRAL = Format(
    signs=("[TOOL_CALLS]",),
    before="[TOOL_CALLS][",
    syntax=JsonObject(),
    between=", ",
    after="]",
    markers=("[TOOL_CALLS]",),
    call_id=_mistral_call_id,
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
    syntax=JsonObject(arguments_key="parameters"),
    between=None,
    after="",
    markers=("<|python_tag|>",),
)
QWEN_XML = Format(
    signs=("<function=", "<parameter="),
    before=HERMES.before,
    syntax=Tagged(
        start="<function=",
        after_name=">\n",
        before_key="<parameter=",
        after_key=">\n",
        after_value="\n</parameter>\n",
        end="</function>",
    ),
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
    syntax=Tagged(
        start="",
        after_name="\n",
        before_key="<arg_key>",
        after_key="</arg_key>\n<arg_value>",
        after_value="</arg_value>\n",
        end=_END_TAG,
    ),
    between=f"\n{_TAG}",
    after="",
    markers=(_TAG,),
    closers=(_END_TAG,),
)
MINIMAX = Format(
    signs=("<minimax:tool_call>",),
    before="<minimax:tool_call>\n",
    syntax=Tagged(
        start='<invoke name="',
        after_name='">\n',
        before_key='<parameter name="',
        after_key='">',
        after_value="</parameter>\n",
        end="</invoke>",
    ),
    between="\n",
    after="\n</minimax:tool_call>",
    markers=("<minimax:tool_call>",),
    closers=("</minimax:tool_call>",),
    cue='<invoke name="',
    has_one_system=True,
)
KIMI = Format(
    signs=("<|im_middle|>",),
    before="<|tool_calls_section_begin|><|tool_call_begin|>",
    syntax=NameThenJson("functions.", "<|tool_call_argument_begin|>", is_numbered=True),
    between="<|tool_call_end|><|tool_call_begin|>",
    after="<|tool_call_end|><|tool_calls_section_end|>",
    markers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    call_id=_kimi_call_id,
)

_CALLS = _deepseek_token("tool calls begin")
_CALL = _deepseek_token("tool call begin")
_SEPARATOR = _deepseek_token("tool sep")
_END_CALL = _deepseek_token("tool call end")
_END_CALLS = _deepseek_token("tool calls end")

DEEPSEEK_V3 = Format(
    signs=(_SEPARATOR, "```json"),
    before=_CALLS + _CALL,
    syntax=NameThenJson(f"function{_SEPARATOR}", "\n```json\n"),
    between=f"\n```{_END_CALL}\n{_CALL}",
    after=f"\n```{_END_CALL}{_END_CALLS}",
    markers=(_CALLS, _CALL),
    closers=(f"```{_END_CALL}", _END_CALL, _END_CALLS),
    writes_own_calls=True,  # Some templates drop a call that has text beside it, or the end of the turn.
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
    thinking_variables=_DEEPSEEK_THINKING,
)
DEEPSEEK_V32 = _dsml_format("function_calls")
DEEPSEEK_V4 = _dsml_format("tool_calls")
DEEPSEEK_V41 = _dsml_format("calls", gap=" ")
GEMMA4 = Format(
    signs=("<|tool_call>", QUOTE),
    before="<|tool_call>",
    syntax=GemmaSyntax(),
    between="<tool_call|><|tool_call>",
    after="<tool_call|>",
    markers=("<|tool_call>",),
    closers=("<tool_call|>",),
    reasoning_tags=ReasoningTags(start="<|channel>thought", end="<channel|>"),
    ends_turn_at_text=True,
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
    reasoning_tags=ReasoningTags(start=f"{CHANNEL}analysis{MESSAGE}", end=f"{END}{START}assistant"),
    answer_start=f"{CHANNEL}final{MESSAGE}",
    thinking_variables={False: {"reasoning_effort": "low"}},  # Reasoning cannot be switched off.
)

# A template may hold the signs of several formats, so those with the more telling signs come first.
FORMATS = (
    HARMONY,
    GEMMA4,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    MINIMAX,
    GLM,
    QWEN_XML,
    KIMI,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    MISTRAL_ARGS,
    MISTRAL,
    LLAMA,
    HERMES,
    GRANITE,
)


def format_of(template: str) -> Format:
    for candidate in FORMATS:
        if all(sign in template for sign in candidate.signs):
            return candidate
    return HERMES
