"""Measures what drafting and verifying cost.

A plain step is a step without draft tokens. Every cost is a fraction of the time that one token takes in a plain step
of the same sequences.
"""

_LEARNING_RATE = 0.25  # A measurement moves a cost by this fraction of the difference.
_ASSUMED_DRAFT_COST = 0.15

# With each plain step, a high cost moves this far back towards the assumed cost.
_ROW_FORGETTING_RATE = 0.002
_DRAFT_FORGETTING_RATE = 0.0002  # Trying a draft model again is dear, since it must first read all that it has missed.


class DraftCosts:
    def __init__(self) -> None:
        self.draft_token = _ASSUMED_DRAFT_COST  # This is the cost of one token from the draft model.
        self._plain_seconds: dict[int, float] = {}  # The key is the number of sequences.
        self._row_costs: dict[tuple[int, int], float] = {}  # The keys are from `_size_class`.

    def is_measured(self, batch_size: int) -> bool:
        return batch_size in self._plain_seconds

    def verified_row(self, batch_size: int, draft_length: int) -> float:
        """Returns what one draft token adds to a step of the served model."""
        key = _size_class(batch_size, draft_length)
        if key in self._row_costs:
            return self._row_costs[key]
        # If shorter drafts have proved cheap, this length is worth a try.
        batch_magnitude, length_magnitude = key
        assumed = _assumed_row_cost(batch_magnitude)
        return min(assumed, self._row_costs.get((batch_magnitude, length_magnitude - 1), assumed))

    def note_plain_steps(self, batch_size: int, steps: int, seconds: float) -> None:
        step_seconds = seconds / steps
        known_seconds = self._plain_seconds.get(batch_size, step_seconds)
        self._plain_seconds[batch_size] = _toward(known_seconds, step_seconds)

        # One slow moment must not end speculation for good.
        for key, cost in self._row_costs.items():
            batch_magnitude, _ = key
            hoped = min(cost, _assumed_row_cost(batch_magnitude))
            self._row_costs[key] = _toward(cost, hoped, _ROW_FORGETTING_RATE * steps)
        hoped = min(self.draft_token, _ASSUMED_DRAFT_COST)
        self.draft_token = _toward(self.draft_token, hoped, _DRAFT_FORGETTING_RATE * steps)

    def note_verifying_step(self, batch_size: int, draft_lengths: list[int], seconds: float) -> None:
        plain_seconds = self._plain_seconds.get(batch_size)
        if not plain_seconds:
            return
        measured = (seconds / plain_seconds - 1) * batch_size / sum(draft_lengths)
        longest = max(draft_lengths)
        known = self.verified_row(batch_size, longest)
        self._row_costs[_size_class(batch_size, longest)] = _toward(known, min(1, max(0, measured)))

    def note_draft_steps(self, batch_size: int, token_count: int, seconds: float) -> None:
        plain_seconds = self._plain_seconds.get(batch_size)
        if plain_seconds and token_count:
            measured = seconds / plain_seconds * batch_size / token_count
            self.draft_token = _toward(self.draft_token, min(2, measured))


def _size_class(batch_size: int, draft_length: int) -> tuple[int, int]:
    """Steps whose sizes are between the same powers of two are taken to cost the same."""
    return batch_size.bit_length(), draft_length.bit_length()


def _assumed_row_cost(batch_magnitude: int) -> float:
    """With more sequences, more of a step is arithmetic, which a draft token needs as much as any other row."""
    return min(0.8, 0.2 + 0.1 * batch_magnitude)


def _toward(old: float, new: float, rate: float = _LEARNING_RATE) -> float:
    return old + min(1, rate) * (new - old)
