"""The store: a process that owns the host arena and the tiers below it, and the client that talks to it.

Only keys and offsets cross the socket. KV goes straight between the device and the arena, which every
client maps. The process imports neither torch nor numpy.
"""
