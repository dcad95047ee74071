import random

from stagepipe.scheduler.heap import KeyedHeap


def test_it_agrees_with_a_dict_in_which_ties_go_to_the_oldest():
    rng, heap, ranks = random.Random(0), KeyedHeap(), {}
    for _ in range(5000):
        item = rng.randrange(20)
        if rng.random() < 0.5:
            if (rank := rng.randrange(5)) != ranks.get(item):
                ranks.pop(item, None)
            ranks[item] = rank
            heap.put(item, rank)
        else:
            ranks.pop(item, None)
            heap.discard(item)
        assert len(heap) == len(ranks)
        assert heap.first() == min(ranks.items(), key=lambda entry: entry[1], default=None)
        assert [heap.nth(index) for index in range(len(ranks) + 1)] == [*sorted(ranks, key=ranks.get), None]


def test_moving_an_entry_for_ever_takes_bounded_memory():
    heap = KeyedHeap()
    heap.put("first", 0.0)
    for rank in range(1, 10_000):
        heap.put("moved", float(rank))
    assert len(heap._heap) < 30
    assert heap.first() == ("first", 0.0)
