"""Keys, KV cache groups and prefix matching. No torch, no I/O and no engine's types."""
