"""The mover for KV on an NVIDIA GPU.

Pages are scattered and small, and the link wants few, large copies. So chunks cross it whole, between
the arena and a ring in GPU memory, and kernels scatter or gather them there, at the GPU's own speed.
"""
