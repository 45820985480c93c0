from tests.scheduling.simulating import ladder_of
from tierserve.scheduling.kv_cache import KVCache, Prefix


def cache_of(frames):
    """Its two lowest tiers take four and five frames for a block."""
    ladder = ladder_of("shell")
    return KVCache(ladder.lineup, ladder.kv_layout(frames), leases=2)


def write(cache, token, tier, blocks=2):
    prefix = Prefix.salted("", 64)
    prefix.extend([token] * 16 * blocks, blocks)
    lease = cache.acquire(prefix, tier, cache.cached_tokens(prefix, tier, 16 * blocks), 16 * blocks)
    cache.publish(lease, prefix, blocks)
    cache.audit([lease])
    cache.release(lease)
    return prefix


def cached(cache, prefix):
    return [cache.cached_tokens(prefix, tier, 1000) for tier in (0, 1)]


def test_eviction_takes_the_least_recent_first_and_its_shells_before_its_core():
    cache = cache_of(frames=22)
    first, second = write(cache, 1, tier=1), write(cache, 2, tier=1)
    write(cache, 1, tier=1)
    write(cache, 3, tier=0, blocks=1)
    assert (cached(cache, first), cached(cache, second)) == ([32, 32], [32, 0])


def test_a_wider_writer_adds_only_its_shells_to_a_cached_core():
    cache = cache_of(frames=20)
    write(cache, 1, tier=0)
    prefix = write(cache, 1, tier=1)
    write(cache, 2, tier=1)  # fits only if the core is held once
    assert cached(cache, prefix) == [32, 32]
