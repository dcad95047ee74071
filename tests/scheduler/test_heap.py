import random

from stagepipe.scheduler.heap import KeyedHeap


def test_it_agrees_with_a_dict_in_which_ties_go_to_the_oldest():
    rng, heap, ranks = random.Random(0), KeyedHeap(), {}
    for _ in range(5000):
        item = rng.randrange(20)
        if rng.random() < 0.5:
            if (priority_key := rng.randrange(5)) != ranks.get(item):
                ranks.pop(item, None)
            ranks[item] = priority_key
            heap.put(item, priority_key)
        else:
            ranks.pop(item, None)
            heap.discard(item)
        assert len(heap) == len(ranks)
        assert heap.first() == min(ranks.items(), key=lambda entry: entry[1], default=None)
        assert [heap.nth(index) for index in range(len(ranks) + 1)] == [*sorted(ranks, key=ranks.get), None]


def test_moving_an_entry_for_ever_takes_bounded_memory():
    heap = KeyedHeap()
    heap.put("first", 0.0)
    for priority_key in range(1, 10_000):
        heap.put("moved", float(priority_key))
    assert len(heap._heap) < 30
    assert heap.first() == ("first", 0.0)
