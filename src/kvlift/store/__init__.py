"""The store: a process that owns the host arena and the tiers below it. `kvlift.client` talks to it.

Only keys and offsets cross the socket. KV goes straight between the device and the arena, which every
client maps. The process imports neither torch nor numpy.

A request comes in through `server`, is answered by `handler`, and reaches `index` and the tiers through `tiering`.
"""
