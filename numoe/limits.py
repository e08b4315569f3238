"""The sizes that the kernels are built for, and the limits that follow from them. numoe.h has the same numbers."""

PAGE_TOKENS = 32  # A page of the KV cache holds this many tokens.
LEAST_PARTITION_TOKENS = 512  # Attention cuts a context into partitions of at least this many tokens.
SPAN_PAGES = 8  # Attention reads whole spans of at most this many pages.
PANEL_COLUMNS = 32  # This many columns of a matrix are stored and multiplied together.
MAX_STEP_ROWS = 16384
MAX_STEPS = 256  # A multi-step is never longer than this.
MAX_OUTPUTS = 128  # This limits a step's sequences, and its rows that need logits.
MAX_CANVAS = 512  # A diffusion model's step may have this many rows that need logits instead.
MAX_RECENT = 8192  # The penalties see at most this many tokens.
MAX_TOP = 20  # An output reports at most this many of the likeliest tokens.
MAX_BIASES = 320
RING_ROWS = 24  # A recurrent state remembers this many inputs.
MAX_RESIDUALS = 8  # A model has at most this many residual streams.
MAX_RATIO = 128  # An entry pools at most this many tokens.
MAX_ENTRY_SIZE = 512
SCORED_ROWS = 64  # On a GPU, an indexer scores this many rows at a time.

# A recurrent state may lag by this many rows. The rest of its ring is for its chunk and convolution.
MAX_UNSETTLED = 12
MAX_SLOTS = 512
MAX_WORKERS = 64
GPU_WORD_BYTES = 4  # A copy to or from a GPU moves whole words.

_MAX_PAGE_TABLE_ENTRIES = 1 << 20

EXPERT_MEMORY_ROWS = 32  # A cache of experts weighs the routes of about this many recent rows.
_LEAST_STAGING_BYTES = 24 << 20


def staging_bytes(expert_bytes: int) -> int:
    """Returns the size of the memory through which a CPU worker reads missing experts of this size in their file."""
    return max(_LEAST_STAGING_BYTES, 2 * expert_bytes)


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def pages_for(tokens: int) -> int:
    return divide_up(tokens, PAGE_TOKENS)


def first_page_in_window(position: int, window: int) -> int:
    """Returns the first page that is read for the token at this position, or for any later token."""
    first_token = max(0, position + 1 - window)
    return first_token // (SPAN_PAGES * PAGE_TOKENS) * SPAN_PAGES


def max_page_table_entries(pages: int) -> int:
    """Returns the limit on all the page tables of a step together. A page that sequences share is in each table."""
    return max(pages, min(MAX_OUTPUTS * pages, _MAX_PAGE_TABLE_ENTRIES))


def hidden_page_bytes(width: int) -> int:
    """Returns the size of a page of hidden states, which are BF16."""
    return 2 * PAGE_TOKENS * width


def mask_bytes(vocabulary: int) -> int:
    """A mask has a bit for each token, in whole words of 32 bits."""
    return divide_up(vocabulary, 32) * 4
