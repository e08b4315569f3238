"""When pictures are encoded, and what the other sequences do meanwhile."""

from numoe.plan import EncoderPlan
from numoe.step import PlacedPicture
from numoe_orchestrator.engine.pictures import Encoding
from numoe_orchestrator.engine.scheduler import Scheduler
from numoe_orchestrator.engine.sequence import Picture
from tests.orchestrator.engine.sequences import generation, plan

ENCODER = EncoderPlan("", "none", most_rows=4, deepstack=0, has_axes=False, sees_ahead=False)


def starting_with_a_picture(number):
    sequence = generation([number] * 8, 1)
    placed = PlacedPicture(bytes([number]), start=0, rows=2, columns=2, rope_shift=0)
    sequence.pictures = (Picture(placed, b"pixels", is_whole=False),)
    return sequence


def test_sequences_that_wait_for_the_encoder_keep_no_text_out_of_a_lane():
    scheduler = Scheduler()
    scheduler.start((plan(),), lanes=2, encoder=ENCODER)
    waiting = [starting_with_a_picture(number) for number in range(3)]
    text = generation([9] * 8, 1)
    scheduler.add([*waiting, text])

    assert isinstance(scheduler.next_batch(), Encoding)
    assert scheduler.next_batch().rows == {text: 8}
