"""Plain torch in the place of the kernels that SGLang's wheel has only for CUDA. Nothing of kvlift's is replaced."""

from functools import partialmethod

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor import model_runner
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod


def stand_in():
    common._cuda_host_register = common._cuda_host_unregister = lambda *_: None
    MHATokenToKVPoolHost.backup_from_device_all_layer = _back_up
    MHATokenToKVPoolHost.load_to_device_per_layer = _load_layer
    MLATokenToKVPoolHost.backup_from_device_all_layer = _back_up_latent
    MLATokenToKVPoolHost.load_to_device_per_layer = _load_latent_layer
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
    SWAKVPool.__init__ = partialmethod(_read_windows_by_full_slot, SWAKVPool.__init__)


def unpin():
    """For LoRA, which pins its tables wherever it runs."""
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *arguments, make=make, pin_memory=False, **keywords: make(*arguments, **keywords))


def replicate_heads():
    """With more ranks than KV heads, do as on a GPU. On the CPU, SGLang would give the spare ranks heads of zeros."""
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config


def _read_windows_by_full_slot(pool, init, *arguments, **keywords):
    """SGLang's torch backend reads a window's pool at the full pool's slots, where its others translate them."""
    init(pool, *arguments, **keywords)
    for name in ("get_key_buffer", "get_value_buffer"):
        get = getattr(pool.swa_kv_pool, name)
        setattr(pool.swa_kv_pool, name, lambda layer, get=get: get(layer)[pool.full_to_swa_index_mapping])


def _back_up(pool, _, host_slots, device_slots, *__, **___):
    for host, device in zip(pool.host_kv_data_refs, pool.device_k_buffers + pool.device_v_buffers, strict=True):
        host[host_slots] = device[device_slots]


def _back_up_latent(pool, _, host_slots, device_slots, *__, **___):
    for host, device in zip(pool.data_refs, pool.device_kv_buffers, strict=True):
        host[host_slots] = device[device_slots]


def _load_latent_layer(pool, _, host_slots, device_slots, layer, *__, **___):
    pool.device_kv_buffers[layer][device_slots] = pool.data_refs[layer][host_slots]


def _load_layer(pool, _, host_slots, device_slots, layer, *__, **___):
    pool.device_k_buffers[layer][device_slots] = pool.k_data_refs[layer][host_slots]
    pool.device_v_buffers[layer][device_slots] = pool.v_data_refs[layer][host_slots]
