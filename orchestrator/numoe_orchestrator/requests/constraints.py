"""Makes the constraints that hold a reply to its request's schema, grammar, tools and reasoning budget."""

from collections.abc import Callable

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.requests.json_text import parse_object
from numoe_orchestrator.requests.options import requires_call
from numoe_orchestrator.requests.template_input import MAX_SCHEMA_CHARACTERS
from numoe_orchestrator.text.grammar.constraint import Constraint
from numoe_orchestrator.text.grammar.grammar import Answer, Grammars, SchemaAnswer
from numoe_orchestrator.text.grammar.watcher import ReasoningBudget, StrictCalls
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import JSON_CALL, Tools
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.splitter import Begun, Splitter

# Constraints and splitters have state, so each sequence needs its own.
MakeConstraint = Callable[[], Constraint | None]
MakeSplitter = Callable[[], Splitter]


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, chat_format: Format, vocabulary: int, budget_message: str) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format
        self._grammars = Grammars(tokenizer, vocabulary)
        self._budget_message = budget_message

    def compile(
        self, request: pb.GenerateRequest, tools: Tools, begun: Begun, make_splitter: MakeSplitter
    ) -> MakeConstraint:
        """Compiles the grammars, which can take seconds, and refuses a schema that cannot be followed."""
        callable_tools = _callable_tools(request, tools)
        for tool in request.tools:
            if tool.strict and tool.name in callable_tools:
                self._grammars.check_enforceable(callable_tools[tool.name])

        must_call = requires_call(request)
        answer = _answer_of(request)
        make_content: MakeConstraint
        if must_call or answer is not None:
            is_single = request.single_tool_call or bool(request.required_tool)
            is_thinking = bool(request.messages) and make_splitter().is_thinking
            guide = self._grammars.guide(
                None if must_call else answer, callable_tools, self._format, is_single, is_thinking, begun
            )
            make_content = guide.copy
        else:
            make_content = self._for_strict_calls(request, callable_tools, make_splitter)
        if not request.HasField("reasoning_budget"):
            return make_content
        return lambda: ReasoningBudget(
            self._tokenizer,
            make_splitter(),
            self._format,
            request.reasoning_budget,
            self._grammars.size,
            make_content(),
            self._budget_message,
        )

    def _for_strict_calls(
        self, request: pb.GenerateRequest, tools: Tools, make_splitter: MakeSplitter
    ) -> MakeConstraint:
        guides = {}
        for tool in request.tools:
            if not tool.strict or tool.name not in tools:
                continue
            for syntax in {JSON_CALL, self._format.syntax.reads_as}:
                guides[tool.name, syntax] = self._grammars.argument_guide(syntax, tools[tool.name])
        if not guides:
            return lambda: None
        return lambda: StrictCalls(self._tokenizer, make_splitter(), guides)


def _answer_of(request: pb.GenerateRequest) -> Answer | None:
    if request.json_schema:
        schema = parse_object(request.json_schema, "The schema", MAX_SCHEMA_CHARACTERS)
        return SchemaAnswer(schema, request.lenient_schema)
    return request.grammar or None


def _callable_tools(request: pb.GenerateRequest, tools: Tools) -> Tools:
    """Returns the tools that the reply may call. Their arguments are an object, unless the schema says otherwise."""
    names = [name for name in tools if request.required_tool in ("", name)]
    return {name: {"type": "object", **tools[name]} for name in names}
