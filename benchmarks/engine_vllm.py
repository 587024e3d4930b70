"""Real vLLM engines for the benchmarks, each in a process of its own, with Llama-3-8B's shape and random weights."""

import json
import multiprocessing
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from kvlift.engines.vllm import transfer_config
from kvlift.units import MIB

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
LOCAL_ONLY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
PEERS = {
    # By default it would not save answers, as kvlift does.
    "offloading": ("OffloadingConnector", {"offload_prompt_only": False}),
    "simple": ("SimpleCPUOffloadConnector", {}),
    "simple-lazy": ("SimpleCPUOffloadConnector", {"lazy_offload": True}),
}
SETTLE_SECONDS = 0.1
LINK_TEST_BYTES = 256 * MIB


class InWorker:
    def randomise(self):
        """With vLLM's dummy weights the KV would be nearly constant, and attention would not depend on it."""
        import torch

        generator = torch.Generator(self.device).manual_seed(0)
        for weight in self.model_runner.get_model().parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
            else:
                weight.data.fill_(1)

    def wipe(self):
        import torch

        for cache in self.model_runner.kv_caches:
            cache.zero_()
        torch.accelerator.synchronize()

    def link_speed(self):
        """The bytes a second of one contiguous copy from pinned memory."""
        from kvlift.tools.bench import HostLink, timed

        link = HostLink(LINK_TEST_BYTES, self.device)
        return LINK_TEST_BYTES / min(timed(link.load) for _ in range(5))


def peer_config(name, host_bytes):
    connector, options = PEERS[name]
    extra_config = {"cpu_bytes_to_use": host_bytes, **options}
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra_config}


def connector_config(name, host_bytes):
    if name in PEERS:
        return peer_config(name, host_bytes)
    return {"none": None, "kvlift": transfer_config(host_size=host_bytes)}[name]


def text(length, seed):
    return random.Random(repr(seed)).choices(range(10, 1000), k=length)


class Engine:
    def __init__(self, model, connector, options):
        import vllm

        self.llm = vllm.LLM(
            model,
            **{
                "load_format": "dummy",
                "skip_tokenizer_init": True,
                "max_num_seqs": 64,
                "gpu_memory_utilization": 0.05,
                "disable_log_stats": False,
                "worker_extension_cls": "benchmarks.engine_vllm.InWorker",
                "kv_transfer_config": connector,
            }
            | options,
        )
        self.llm.collective_rpc("randomise")

    def first_token(self, prefix_tokens, new_tokens, seed):
        """Seconds to it, after a prefix that the GPU's cache has, and after one that only the host has."""
        prefix = text(prefix_tokens, prefix_tokens)
        self._generate([[*prefix, 5]], 1)
        seconds = {}
        for source in ("gpu", "host"):
            time.sleep(SETTLE_SECONDS)
            if source == "host":
                self._forget()
            prompt = prefix + text(new_tokens, (seed, source))
            before = self._metrics()
            start = time.perf_counter()
            (output,) = self._generate([prompt], 1)
            seconds[source] = time.perf_counter() - start
            assert prefix_tokens - 128 <= output.num_cached_tokens <= prefix_tokens
        gained = self._metrics() - before
        assert gained["external_prefix_cache_hits"] >= prefix_tokens - 128, gained
        return seconds

    def hit_is_exact(self):
        def answer():
            (output,) = self._generate([text(8192 + 63, "exact")], 16, logprobs=0)
            time.sleep(SETTLE_SECONDS)
            return [[(token, own.logprob) for token, own in step.items()] for step in output.outputs[0].logprobs]

        _, from_gpu = answer(), answer()
        self._forget()
        return answer() == from_gpu

    def unique_prompts(self, count, seed):
        """Tokens a second, with no hit at all."""
        prompts = [text(256 + n % 512, (seed, n)) for n in range(count)]
        # Or how many make the first step is a race, and decides the shape of all later steps and 5% of the time.
        self.llm.sleep(level=0)
        start = time.perf_counter()
        self.llm.enqueue([{"prompt_token_ids": prompt} for prompt in prompts], self._sampling(32), use_tqdm=False)
        # After `wake_up`, kvlift would check the weights.
        self.llm.llm_engine.engine_core.call_utility("resume_scheduler")
        self.llm.wait_for_completion(use_tqdm=False)
        return sum(len(prompt) + 32 for prompt in prompts) / (time.perf_counter() - start)

    def own_metrics(self):
        return {name: value for name, value in self._metrics().items() if name.startswith(("kvlift", "num_preempt"))}

    def in_worker(self, method, *args):
        (result,) = self.llm.collective_rpc(method, args=args)
        return result

    def _sampling(self, tokens, **options):
        from vllm import SamplingParams

        return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)

    def _generate(self, prompts, tokens, **options):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(prompts, self._sampling(tokens, **options), use_tqdm=False)

    def _forget(self):
        """Zeroed too, or stale pages could pass for restored ones."""
        # A peer lets go of the blocks that it has saved only at a later step.
        while not self.llm.reset_prefix_cache():
            self._generate([[5]], 1)
        self.llm.collective_rpc("wipe")
        # After such calls kvlift checks the weights once, which is no part of a hit.
        self._generate([[5]], 1)

    def _metrics(self):
        found = Counter()
        for metric in self.llm.get_metrics():
            labels = [value for label, value in metric.labels.items() if label not in ("model_name", "engine")]
            found[" ".join([metric.name.removeprefix("vllm:"), *labels])] += getattr(metric, "value", 0)
        return found


def _serve(pipe, *arguments):
    # The pipe is closed first, or a failure here would leave the caller waiting while Python waits for vLLM.
    with ExitStack() as stack, pipe:
        engine = Engine(*arguments)
        stack.callback(engine.llm.llm_engine.engine_core.shutdown)
        for method, *args in iter(pipe.recv, None):
            pipe.send(getattr(engine, method)(*args))


class Remote:
    """An `Engine` in a process of its own."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *arguments))
        self._process.start()
        theirs.close()

    def __call__(self, *call):
        self._pipe.send(call)
        return self._pipe.recv()

    def stop(self):
        with suppress(OSError):
            self._pipe.send(None)

    def join(self):
        self._process.join()


def write_model(name, config):
    """Return its folder. That is the same in every run, so that vLLM finds what it has compiled before."""
    folder = Path(__file__).parents[1] / "build" / "models" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
