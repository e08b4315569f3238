"""Builds the prompt from which a model judges whether a document answers a query."""

import re

from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

ANSWERS = ("yes", "no")

# Qwen3-Reranker was trained on this prompt. Its GGUF files have it, but its folders do not.
_USUAL_TEMPLATE = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_SHIELD = "\ufdd0"  # `Tokenizer.encode` explains this.


def rerank_prompt(tokenizer: Tokenizer, query: str, document: str) -> list[int]:
    """Only the template may write control tokens."""
    texts = {"query": query, "document": document}

    def shielded_text(field: re.Match[str]) -> str:
        return tokenizer.shielded(texts[field[1]], _SHIELD)

    template = tokenizer.vocabulary.rerank_template or _USUAL_TEMPLATE
    prompt = re.sub(r"\{(query|document)\}", shielded_text, template)
    return tokenizer.with_bos(tokenizer.encode(prompt, _SHIELD))
