"""What kvlift's wrapper of the linker does in another way than SGLang's own, with SGLang's real classes."""

import random
from array import array
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import get_storage_hash_str

from kvlift.engines.sglang import hash_cache
from kvlift.engines.sglang.linker_wrapper import PrefixLinkerWrapper
from tests.real_sglang.pools import IS_OLDEST
from tests.support.real_engines import tokens

pytestmark = pytest.mark.each_release

CHUNK = 64


def bare_wrapper(page=1, hash_pages=get_storage_hash_str):
    """One with no tree. A node is the hash of its last page."""
    wrapper = object.__new__(PrefixLinkerWrapper)
    wrapper.cache = SimpleNamespace(page_size=page, get_last_hash_value=lambda node: node)
    wrapper._hash_cache = hash_cache.ChunkHashCache(hash_pages, page, CHUNK)
    return wrapper


def assert_chunks_hash_as_in_sglang(wrapper, key, on_device=0, last_hash=None):
    page = wrapper.cache.page_size
    arguments = (key, SimpleNamespace(last_device_node=last_hash), on_device)
    ours = wrapper._tail_hashes(*arguments)
    theirs = UnifiedCacheLinkerWrapper._tail_hashes(wrapper, *arguments)
    chunk_ends = slice((CHUNK - 1 - on_device % CHUNK) // page, None, CHUNK // page)
    assert (len(ours), ours[chunk_ends]) == (len(theirs), theirs[chunk_ends])


@pytest.mark.parametrize("is_bigram", [False, True], ids=["tokens", "bigrams"])
@pytest.mark.parametrize("page", [1, 4, 16])
def test_cached_hashes_are_sglangs_wherever_prompts_part_or_the_device_ends(page, is_bigram, monkeypatch):
    monkeypatch.setattr(hash_cache, "MIN_SPAN_TOKENS", 100)
    monkeypatch.setattr(hash_cache, "MAX_CHUNKS", 200)
    wrapper = bare_wrapper(page)
    draw = random.Random(0)
    prompt = tokens(700)

    def near_a_chunks_end():
        return CHUNK * draw.randrange(1, 11) + draw.choice([-1, 0, 1, 2, 30])

    for _ in range(400):
        edited = array("q", prompt)
        edited[near_a_chunks_end()] += draw.randrange(2)
        namespace = draw.choice([{}, {}, {"cache_salt": "a"}, {"extra_key": "a"}])
        key = RadixKey(edited, is_bigram=is_bigram, limit=near_a_chunks_end(), **namespace)
        on_device = draw.choice([0, min(len(key), near_a_chunks_end())]) // page * page
        assert_chunks_hash_as_in_sglang(wrapper, key, on_device, draw.choice(["0a" * 32, "0b" * 32, None]))
    assert len(wrapper._hash_cache._spans) <= 100


def test_a_longer_prompt_is_hashed_only_from_the_last_whole_span_on():
    hash_pages = Mock(wraps=get_storage_hash_str)
    wrapper = bare_wrapper(hash_pages=hash_pages)
    prompt = array("q", tokens(5000))
    assert_chunks_hash_as_in_sglang(wrapper, RadixKey(prompt[:4500]))
    hash_pages.reset_mock()
    assert_chunks_hash_as_in_sglang(wrapper, RadixKey(prompt))
    assert [len(call.args[0]) for call in hash_pages.mock_calls] == [5000 - 4096]


@pytest.mark.skipif(IS_OLDEST, reason="its keys have no media")
def test_the_same_tokens_with_other_media_have_other_hashes():
    wrapper = bare_wrapper()
    prompt = array("q", tokens(4000))
    identity_class = type(RadixKey(prompt).media_identity)
    for boundaries in ((), ((2000, b"a" * 32),), ((2000, b"b" * 32),)):
        assert_chunks_hash_as_in_sglang(wrapper, RadixKey(prompt, media_identity=identity_class(boundaries)))


def test_a_key_has_no_field_that_the_cache_of_hashes_overlooks():
    """If a new one enters the hash of a page other than the first, `ChunkHashCache.serves` must know of it."""
    known = {"token_ids", "is_bigram", "limit", "extra_key", "cache_salt", "request_cache_salt", "media_identity"}
    assert set(RadixKey.__slots__) <= known


@pytest.mark.parametrize("num_saves", [0, 1])
def test_a_step_begins_once_whether_or_not_a_save_is_under_way(num_saves):
    wrapper = bare_wrapper()
    wrapper.cache_linker = Mock(num_completed_offloads=lambda: 0)
    wrapper.pending_offloads = [None] * num_saves
    wrapper.acked_offloads = []
    wrapper.pending_publications = []
    wrapper.prefetches = {}
    cache = object.__new__(UnifiedRadixCache)
    vars(cache).update(linker=wrapper, pp_size=1, _all_reduce_attn_groups=Mock())
    cache.check_hicache_events()
    wrapper.cache_linker.begin_step.assert_called_once()
