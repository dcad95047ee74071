from stagepipe.scheduler.cache import CacheIndex

MB = 2**20


def filled(budget_mb, keys):
    dropped = []
    cache = CacheIndex(budget_mb * MB, dropped.append)
    for key in keys:
        assert cache.allocate(key, MB) and not cache.query(key)
        cache.finish(key, MB)
    return cache, dropped


def test_the_least_recently_used_entry_goes_first():
    cache, dropped = filled(3, "abc")
    assert cache.query("a") and cache.allocate("d", 2 * MB)
    assert dropped == ["b", "c"] and cache.nbytes == 3 * MB


def test_an_entry_keeps_only_the_room_that_it_used_and_an_unwritten_one_none():
    cache, dropped = filled(4, "")
    assert cache.allocate("a", 2 * MB) and cache.allocate("b", 2 * MB) and not cache.allocate("a", 1)
    cache.finish("a", MB)
    cache.finish("b", None)
    assert (cache.nbytes, dropped, cache.query("a"), cache.query("b")) == (MB, ["b"], True, False)


def test_a_held_entry_is_never_evicted_and_nothing_is_evicted_in_vain():
    cache, dropped = filled(2, "ab")
    cache.hold("a")
    assert not cache.allocate("c", 2 * MB) and dropped == []
    cache.report_lost("a")
    assert not cache.query("a") and dropped == []
    cache.release("a")
    assert dropped == ["a"] and cache.allocate("c", 2 * MB)
