"""Where an engine keeps its KV: strided tensors and named axes, captured once as addresses and strides."""

from kvlift.layout.layer import LayerLayout
from kvlift.layout.paged import Group, PagedKV

__all__ = ["Group", "LayerLayout", "PagedKV"]
