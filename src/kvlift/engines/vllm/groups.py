"""vLLM's KV cache groups in kvlift's terms. The scheduler and each worker work these out alike."""

from math import lcm
from typing import Any

from kvlift.core.groups import KVGroupSpec
from kvlift.errors import ConfigError, LayoutError
from kvlift.transfer.chunk import round_up

# By the name of the group's manager from 0.35 on, and of its spec before. Subclasses can't be trusted to
# follow their parent's rule, so each is listed.
_WHOLE = {"FullAttention", "MLAAttention", "SinkFullAttention"}
_WINDOW = {"SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow"}


def groups_of(config: Any, kv_cache_config: Any, chunk_tokens: int) -> dict[int, KVGroupSpec]:
    """By vLLM's group id. Groups in host memory, and those that no prefix hit restores, are left alone."""
    groups = kv_cache_config.kv_cache_groups
    own = [number for number in kv_cache_config.prefix_cacheable_group_ids if not groups[number].host_resident]
    if not own:
        raise LayoutError("this model has no KV cache that a prefix hit could restore")
    chunk_tokens = round_up(chunk_tokens, lcm(*(_block_size(group) for group in groups)))
    return {number: _group_spec(config, groups[number], chunk_tokens) for number in own}


def specs_of(group: Any) -> dict[str, Any]:
    """Each layer's spec, by name."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    each = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: each.get(name, group.kv_cache_spec) for name in group.layer_names}


def _block_size(group: Any) -> int:
    return int(getattr(group, "kv_cache_spec", group).block_size)


def _group_spec(config: Any, group: Any, chunk_tokens: int) -> KVGroupSpec:
    if hasattr(group, "manager_config"):
        name, terms = group.manager_config.manager_cls.__name__, group.manager_config.params
    else:
        terms = next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {}).values()), group.kv_cache_spec)
        name = type(terms).__name__
    kind = name.removesuffix("Manager").removesuffix("Spec")
    reach: int | None
    if kind in _WHOLE:
        reach = None
    elif kind in _WINDOW:
        # The token to be computed is the window's last.
        reach = max(1, terms.sliding_window - 1 + getattr(terms, "extra_retained_tokens", 0))
    elif kind == "ChunkedLocalAttention":
        reach = terms.attention_chunk_size
    elif kind != "Mamba":
        raise LayoutError(f"kvlift doesn't know what a hit needs of this model's {name} layers: run without kvlift")
    elif not config.cache_config.enable_prefix_caching or getattr(terms, "mamba_cache_mode", "align") != "align":
        raise ConfigError("vLLM keeps no Mamba state for kvlift to save: add --enable-prefix-caching")
    else:
        reach = 1
    return KVGroupSpec(chunk_tokens, _block_size(group), reach, is_state=kind == "Mamba")
