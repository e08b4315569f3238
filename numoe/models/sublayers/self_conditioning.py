"""Self-conditioning: the two ends of a diffusion model that is told what its last step has guessed.

A guess is the sum of all tokens' embeddings, each weighted by its probability. It goes out as a returned state, and
comes back with the next step, so a worker keeps nothing of a canvas.
"""

from dataclasses import dataclass

from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import GEGLU
from numoe.graph.rows import Rows
from numoe.graph.weights import ExpertWeights, Matrix
from numoe.models.sublayers.base import RESIDUAL, Layer, Shapes
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding

_SLICE_TOKENS = 1 << 16  # The kernels cannot load a matrix that is as deep as a whole vocabulary.
_NORM = "self_cond_pre_norm.weight"
_NETWORK = ("self_cond_gate.weight", "self_cond_up.weight", "self_cond_down.weight")


def transposed_embeddings(vocabulary: int) -> dict[str, range]:
    """The transposed embeddings are held in slices. Returns each slice's name, with its tokens."""
    slices = {}
    for start in range(0, vocabulary, _SLICE_TOKENS):
        slices[f"{start}.token_embd_transposed.weight"] = range(start, min(vocabulary, start + _SLICE_TOKENS))
    return slices


@dataclass(frozen=True, kw_only=True)
class SelfConditionedEmbedding(TokenEmbedding):
    """A canvas's row is rms(embedding + network(norm(guess))). A prompt's row is just its embedding."""

    width: int
    epsilon: float

    def shapes(self) -> Shapes:
        gate, up, down = _NETWORK
        inward = (self.width, self.hidden)
        return super().shapes() | {_NORM: (self.hidden,), gate: inward, up: inward, down: (self.hidden, self.width)}

    def values_in(self, graph: GraphBuilder, result: Rows) -> dict[str, Rows]:
        guesses = graph.norm(graph.given_values(self.hidden, at=0), _NORM, self.epsilon)
        conditioned = graph.experts(guesses, None, ExpertWeights(_NETWORK, (range(self.width),)), GEGLU, "guesses")
        normed = graph.norm_groups(graph.add(conditioned, result), self.hidden, self.epsilon)
        return {RESIDUAL: graph.copy_given_rows(result, normed)}


@dataclass(frozen=True, kw_only=True)
class GuessingOutput(OutputLayer):
    embedding_scale: float

    def stage_shapes(self) -> Shapes:
        slices = transposed_embeddings(self.projection.vocabulary)
        return {name: (self.projection.hidden, len(tokens)) for name, tokens in slices.items()}

    def build(self, layer: Layer) -> None:
        x = self.reader.build(layer, layer.values.pop(RESIDUAL))
        logits = layer.graph.join(self.projection.run(layer, x))
        layer.graph.sample(logits, 1 / self.logit_divisor, probability_scale=self.embedding_scale)
        guesses: list[Rows] = []
        for name, tokens in transposed_embeddings(logits.width).items():
            probabilities = layer.graph.splice([(logits, slice(tokens.start, tokens.stop))])
            guesses += layer.graph.project(probabilities, Matrix(name))
        layer.graph.return_states(layer.graph.sum(guesses))
