"""Adapters: the only code that imports an engine. They translate, and leave policy to the layers below."""
