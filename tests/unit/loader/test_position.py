"""Epochs of ten samples, with no data and no loader."""

import pytest

from datapipe.loader.position import Position
from datapipe.plan.base import Cursor


def start(epoch):
    return Cursor(epoch, 0, 10)


NEW, MIDDLE, END = Position.at(start(0)), Cursor(2, 4, 10), Cursor(2, 10, 10)


def next_start(position):
    return position.iterating(start).cursor


def test_each_iteration_is_the_next_epoch_even_after_a_break():
    broken = NEW.iterating(start).after_batch(Cursor(0, 2, 10))
    assert (next_start(NEW), broken.epoch, next_start(broken)) == (start(0), 0, start(1))
    assert (broken.exhausted().epoch, next_start(broken.exhausted())) == (1, start(1))


def test_an_epoch_chosen_during_an_iteration_is_the_next():
    chosen = NEW.iterating(start).with_epoch(start(5)).after_batch(Cursor(0, 10, 10)).exhausted()
    assert next_start(chosen) == start(5)


@pytest.mark.parametrize(
    ("restored", "epoch", "wanted", "discards"),
    [
        (MIDDLE, 2, MIDDLE, False),
        (MIDDLE, 3, start(3), True),
        (MIDDLE, 0, start(0), True),
        (END, 2, END, False),
        (END, 3, start(3), False),
        (END, 4, start(4), True),
        (start(0), 4, start(4), False),
    ],
)
def test_choosing_an_epoch_keeps_a_restored_place_only_if_it_lies_there(restored, epoch, wanted, discards):
    loaded = NEW.after_load(restored)
    assert next_start(loaded.with_epoch(start(epoch))) == wanted
    assert loaded.discarded_by(epoch) == (restored if discards else None)


def test_plain_iteration_carries_on_from_a_restored_place():
    assert [next_start(NEW.after_load(cursor)) for cursor in (MIDDLE, END)] == [MIDDLE, start(3)]


def test_a_look_at_a_batch_does_not_lose_the_restored_place():
    looked = NEW.after_load(MIDDLE).iterating(start).after_batch(Cursor(2, 6, 10))
    assert next_start(looked.with_epoch(start(2))) == MIDDLE
    assert looked.discarded_by(7) is None


def test_a_resumed_epoch_that_is_done_restarts_whole_however_often_it_is_chosen():
    done = NEW.after_load(MIDDLE).iterating(start).exhausted()
    once = done.with_epoch(start(2))
    assert next_start(once) == next_start(once.with_epoch(start(2))) == start(2)
