"""Everything between text and tokens.

`grammar` and `chat` do not import each other. Both may import `tool_calls`, and all three may import `tokenizer`.
"""
