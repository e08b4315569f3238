"""Decides what holds a request's answers to its schema, its tools and its reasoning budget."""

from collections.abc import Callable

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.sequence import Constraint
from numoe_orchestrator.text.grammar.grammar import Grammars
from numoe_orchestrator.text.grammar.watcher import ReasoningBudget, StrictCalls
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import JSON_CALL, Tools
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.lark import Schema
from numoe_orchestrator.text.tool_calls.splitter import Splitter

MakeConstraint = Callable[[], Constraint | None]  # Each answer needs one of its own.


class Constraints:
    def __init__(self, tokenizer: Tokenizer, form: Format, vocabulary: int) -> None:
        self._tokenizer, self._form = tokenizer, form
        self._grammars = Grammars(tokenizer, vocabulary)

    def for_request(
        self, request: pb.GenerateRequest, schema: Schema | None, tools: Tools, splitter: Callable[[], Splitter]
    ) -> MakeConstraint:
        """It compiles the grammars, which can take seconds, and refuses a schema that cannot be followed."""
        make_inner = self._for_content(request, schema, tools, splitter)
        if not request.HasField("reasoning_budget"):
            return make_inner
        size = self._grammars.size
        return lambda: ReasoningBudget(
            self._tokenizer, splitter(), self._form, request.reasoning_budget, size, make_inner()
        )

    def _for_content(
        self, request: pb.GenerateRequest, schema: Schema | None, tools: Tools, splitter: Callable[[], Splitter]
    ) -> MakeConstraint:
        objects = {
            name: {"type": "object", **each} for name, each in tools.items() if request.required_tool in ("", name)
        }
        is_forced = request.tool_choice == "required" or bool(request.required_tool)
        if is_forced or schema is not None:
            is_single = request.single_tool_call or bool(request.required_tool)
            continues = request.continue_last_message or not request.messages  # A bare prompt has no channels to open.
            text_schema = None if is_forced else schema
            return self._grammars.guide(
                text_schema, objects, self._form, is_single, splitter().is_thinking, continues
            ).copy
        guides = {
            (tool.name, syntax): self._grammars.argument_guide(syntax, objects[tool.name])
            for tool in request.tools
            if tool.strict and tool.name in objects
            for syntax in {JSON_CALL, self._form.syntax.reads_as}
        }
        return lambda: StrictCalls(self._tokenizer, splitter(), guides) if guides else None
