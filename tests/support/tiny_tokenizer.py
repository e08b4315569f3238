"""The tiny models' tokenizer."""

import tokenizers
import transformers

VOCABULARY = 403
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TRAINING_TEXT = (
    "The quick brown fox jumps over the lazy dog, and the other experts are mixed with the rest of their "
    "weights. Each token chooses several of them. Übermäßig große Wörter, 你好世界 and 12345 numbers."
)


def make_tokenizer():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 30, special_tokens=CONTROL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator([_TRAINING_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token=CONTROL_TOKENS[0], chat_template=TEMPLATE
    )
