"""Names for the weights that an engine has loaded, which the keys of its KV are derived from. No engine is imported."""
