"""Templates, ends of turns and calls, through a real service whose model always says the same."""

import json

import pytest

from tests.support.processes import ANY_PORTS, numoe, refusal, serving
from tests.support.scripted import BODIES, CHATML, FIRST_PIECE, HI, call, said_everywhere, write_scripted

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": CITY}
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def scripted(tmp_path, *arguments, **options):
    return serving("-m", write_scripted(tmp_path / "m.gguf", *arguments, **options), "-t", 1)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("chatml", "leaves out the conversation"),
        ("<!DOCTYPE html><title>404</title>", "DOCTYPE"),
        ("{% for m in messages %}", "chat template failed"),
        ("", "leaves out the conversation"),
    ],
)
def test_a_template_is_tried_at_start_up(tmp_path, template, cause):
    (file := tmp_path / "template.jinja").write_text(template)
    good = write_scripted(tmp_path / "good.gguf")
    assert cause in refusal("serve", *ANY_PORTS, "-m", good, "--chat-template-file", file)


def test_a_models_own_bad_template_stops_only_chats(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", template="chatml")
    assert "--chat-template-file" in refusal("run", "-m", model, "-p", "Hi")
    assert numoe("run", "-m", model, "-p", "Hi", "-no-cnv", "--temp", 0).stdout.startswith("Good day")


def test_a_role_that_the_template_drops_is_not_lost(tmp_path):
    template = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with scripted(tmp_path, template=template) as server:
        prompt = server.client.tokenize_prompt(messages=[{"role": "system", "content": "Be brief."}, *HI])
        assert "user\nBe brief.\n\nHi<|im_end|>" in server.client.detokenize(prompt)
        reply = call(server.http, "/apply-template", {"messages": [*HI, {"role": "tool", "content": "Sun"}]})
        assert "user\nHi\n\nResult of the tool: Sun<|im_end|>" in json.loads(reply.text)["prompt"]


def test_the_template_for_tools_is_used_only_with_tools(tmp_path):
    def add_template(out):
        out.add_chat_template([{"name": "tool_use", "template": f"Tools! {CHATML}"}])

    pieces = ["<tool_call>", '{"name": "weather", "arguments": {"city": "Oslo"}}', "</tool_call>"]
    with scripted(tmp_path, pieces, PLAIN, add_template) as server:
        assert said_everywhere(server, [WEATHER]) == ("", [{"city": "Oslo"}])
        assert "Tools!" not in server.client.detokenize(server.client.tokenize_prompt(messages=HI))


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_it(tmp_path):
    pieces = ["Wait.", "<tool_call>", '\n{"name": "weather", "arguments": ', '{"town": "Oslo"}}', "\n</tool_call>"]
    with scripted(tmp_path, pieces) as server:
        assert said_everywhere(server, [WEATHER]) == ("Wait.", [{"town": "Oslo"}])
        # Three pieces and 17 bytes end the call. After that, this model starts again.
        assert said_everywhere(server, [WEATHER | {"strict": True}], max_tokens=20) == ("Wait.", [{"city": "Lima"}])


@pytest.mark.parametrize(
    ("template", "edit_keys"),
    [
        (CHATML, lambda out: out.add_array("tokenizer.ggml.eos_token_ids", [FIRST_PIECE + 3, FIRST_PIECE + 1])),
        (CHATML.replace("<|im_end|>", "<|over|>"), lambda out: None),
    ],
    ids=["in a list", "in the template"],
)
def test_every_end_token_that_the_file_names_ends_the_turn(tmp_path, template, edit_keys):
    with scripted(tmp_path, ["Yes", "<|over|>", " and more"], template, edit_keys) as server:
        assert said_everywhere(server) == ("Yes", [])


def test_a_request_can_stop_at_a_control_token(tmp_path):
    with scripted(tmp_path, ["Yes", "<|pause|>", " and more"]) as server:
        assert said_everywhere(server) == ("Yes and more", [])
        assert said_everywhere(server, stop_token_ids=[FIRST_PIECE + 1]) == ("Yes", [])
        for stop, text in (("<|pause|>", "Yes"), ("s<|pause|> a", "Ye"), ("<|pause|> or", "Yes and more")):
            assert server.client.generate(messages=HI, temperature=0, stop=stop).text == text
        reply = call(server.http, "/v1/messages", BODIES["/v1/messages"] | {"stop_sequences": ["<|pause|>"]})
        assert json.loads(reply.text)["stop_sequence"] == "<|pause|>"
