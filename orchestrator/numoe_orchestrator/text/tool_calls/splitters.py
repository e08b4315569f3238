"""Chooses the splitter for a reply."""

import re

from numoe_orchestrator.text.tool_calls.calls import Tools
from numoe_orchestrator.text.tool_calls.channel_splitter import ChannelSplitter
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.marker_splitter import MarkerSplitter
from numoe_orchestrator.text.tool_calls.splitter import Begun, Splitter


def splitter_for(
    call_format: Format,
    tools: Tools,
    prompt_end: str = "",
    is_json: bool = False,
    begun: Begun = None,
    controls: re.Pattern[str] | None = None,
) -> Splitter:
    """Without `tools`, nothing is a call. With `is_json`, the reply's text is JSON, so a call needs its marker.

    `controls` finds control tokens, which are never text.
    """
    if call_format.has_channels:
        return ChannelSplitter(call_format, tools, begun)
    has_opened_reasoning = prompt_end.rstrip().endswith(call_format.reasoning_tags.start)
    return MarkerSplitter(call_format, tools, has_opened_reasoning, is_json, begun, controls)
