"""Small plans and sequences for the scheduler's tests."""

from numoe.limits import pages_for
from numoe.plan import ModelPlan
from numoe.step import Sampler
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.engine.policies.scoring import Scoring
from numoe_orchestrator.engine.sequence import Sequence

PAGES = 8


def plan(pages=PAGES, step_rows=64, slots=0):
    return ModelPlan("", "none", pages, step_rows, (), (), slots=slots)


def generation(tokens, new, **options):
    return Sequence(list(tokens), Generating(Sampler(), len(tokens) + new, **options))


def scoring(tokens):
    return Sequence(list(tokens), Scoring())


def decoding(tokens, new=100, **options):
    """Returns a sequence whose prompt has been computed, in pages that no cache knows of."""
    sequence = generation(tokens, new, **options)
    sequence.cache.computed = len(tokens) - 1
    sequence.cache.pages = list(range(pages_for(len(tokens))))
    return sequence
