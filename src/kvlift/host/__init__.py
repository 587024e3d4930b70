"""The machine: its memory, its NUMA nodes and shared mappings."""
