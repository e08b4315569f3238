"""What the chat of `numoe run` sends to its service."""

import io
from types import SimpleNamespace

from numoe.v1.inference_pb2 import GenerateReply
from numoe_orchestrator.cli.conversation import Conversation


class RecordingClient:
    def __init__(self):
        self.conversations = []

    def stream(self, messages, return_canvas):
        self.conversations.append(messages)
        yield GenerateReply(text="Good day", finish_reason="stop")

    def status(self):
        return SimpleNamespace(context=0)


def test_regen_asks_the_same_again_with_its_images_even_if_it_reads_like_a_command(monkeypatch):
    client = RecordingClient()
    conversation = Conversation(client, is_chat=True, system_prompt=None, prints_replies=False)
    conversation.next_images = [b"an image"]
    conversation.ask("/help")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"/regen\n")))
    conversation.chat(is_single_turn=False)
    assert client.conversations == [[{"role": "user", "content": "/help", "images": [b"an image"]}]] * 2
