"""A real vLLM engine with kvlift attached, and the means to tell what served a request."""

import functools
import gc
import io
import logging
import os
import pickle
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import Pipe, get_context

import psutil
import pytest
import vllm
from vllm import SamplingParams

from kvlift.engines.vllm import transfer_config

# Imported once, before the forks: it takes longer than starting an engine. On a GPU, the others would start CUDA.
import_module("vllm.entrypoints.llm")
if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
    for module in ("v1.worker.cpu_worker", "model_executor.models.llama", "v1.core.sched.async_scheduler"):
        import_module(f"vllm.{module}")
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
# vLLM collects garbage several times as it starts.
gc.freeze()

VOCABULARY = 1024
C = 64
"""The tokens in a chunk and in a block, unless the model needs more."""


def in_child(function):
    """Run in a fork, since a process can hold only one engine in its life."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        read, write = os.pipe()
        if not (pid := os.fork()):
            try:
                outcome = function(*args, **kwargs), None
            except BaseException:  # noqa: BLE001 - it is raised again in the parent
                outcome = None, traceback.format_exc()
            with os.fdopen(write, "wb") as pipe:
                pickle.dump(outcome, pipe)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            os._exit(0)
        os.close(write)
        try:
            with os.fdopen(read, "rb") as pipe:
                result, failure = pickle.load(pipe)
        finally:
            os.kill(pid, 9)
            os.waitpid(pid, 0)
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    return run


def sampling(max_tokens=4, **options):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, **options)


def scored(output):
    (completion,) = output.outputs
    return [(token, step[token].logprob) for token, step in zip(completion.token_ids, completion.logprobs, strict=True)]


class Engine:
    def __init__(self, model, settings=(), **options):
        defaults = {
            "kv_transfer_config": transfer_config(**{"host_size": "128MB", **dict(settings)}),
            "worker_extension_cls": "tests.real_vllm.inside.Inside",
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "enable_prefix_caching": True,
            "disable_log_stats": False,
            "block_size": C,
            "max_model_len": 1536,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 1536,
            "kv_cache_memory_bytes": 32 << 20,
            "gpu_memory_utilization": 0.02,
        }
        self._log = io.StringIO()
        logging.getLogger("kvlift").addHandler(logging.StreamHandler(self._log))
        self.llm = vllm.LLM(model, **defaults | options)
        self.frontend = self.llm.llm_engine
        self.scheduler = self.frontend.engine_core.engine_core.scheduler
        connector = self.scheduler.connector
        self.kvlift = connector and getattr(connector, "_connectors", [connector])[-1]._scheduler
        self._seen = Counter()

    @property
    def chunk(self):
        return self.kvlift._chunk_tokens

    @property
    def log(self):
        return self._log.getvalue()

    def workers(self, method, *args):
        return self.llm.collective_rpc(method, args=args)

    def answers(self, prompts, params=None, **options):
        """Each prompt's greedy tokens with their logprobs."""
        prompts = [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt in prompts]
        outputs = self.llm.generate(prompts, params or sampling(), use_tqdm=False, **options)
        self.settle()
        return [*map(scored, outputs)]

    def answer(self, prompt, params=None, **options):
        return self.answers([prompt], params, **options)[0]

    def replay(self, prompt, params=None, **options):
        """The answer with nothing left on the device, and the counters that it moved."""
        self.forget()
        self.counted()
        return self.answer(prompt, params, **options), self.counted()

    def hit(self, prompt, params=None, **options):
        """The tokens that a replay gets from the host tier. None of their pages may be left empty."""
        _, counted = self.replay(prompt, params, **options)
        self.assert_filled(counted["prompt_tokens"])
        return counted["loaded_tokens[host]"]

    def assert_filled(self, tokens):
        block = self.kvlift.offload._groups[0].block_size
        assert min(self.workers("filled_pages")) >= -(-tokens // block)

    def forget(self):
        assert self.llm.reset_prefix_cache()
        self.workers("wipe_device")

    def reload_weights(self, path):
        """As an RL trainer does it, with the plain reset."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})
        assert self.llm.reset_prefix_cache()

    def evict(self):
        """Empty the device as other requests would, so that kvlift sees no reset."""
        assert self.scheduler.kv_cache_manager.block_pool.reset_prefix_cache()
        self.workers("wipe_device")

    def abort(self, name):
        self.frontend.abort_request([name])

    def add(self, name, prompt, params=None):
        return self.frontend.add_request(name, {"prompt_token_ids": prompt}, params or sampling())

    def step_until(self, condition):
        """Returns the answers that were completed on the way."""
        finished = {}

        def step():
            if not (done := condition()):
                finished.update(
                    {output.request_id: scored(output) for output in self.frontend.step() if output.finished}
                )
            return done

        deadline = time.monotonic() + 300
        while not step():
            assert time.monotonic() < deadline, "the engine never got there"
        return finished

    def settle(self):
        """An engine in this process steps only when told to."""
        core = self.frontend.engine_core.engine_core
        return self.step_until(lambda: not self.scheduler.has_requests() and not core.batch_queue)

    def metrics(self):
        found = Counter()
        for metric in self.llm.get_metrics():
            if hasattr(metric, "value"):
                labels = [value for label, value in metric.labels.items() if label not in ("model_name", "engine")]
                found[
                    metric.name.removeprefix("vllm:").removeprefix("kvlift_") + "".join(f"[{v}]" for v in labels)
                ] += metric.value
        return found

    def counted(self):
        """What the metrics have gained since the last call."""
        before, self._seen = self._seen, self.metrics()
        return self._seen - before

    def assert_clean(self):
        self.settle()
        metrics, pool = self.metrics(), self.scheduler.kv_cache_manager.block_pool
        assert metrics["capacity_bytes"]
        assert (metrics["open_requests"], metrics["held_blocks"], metrics["leases"]) == (0, 0, 0)
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert not self.scheduler.requests
        assert not self.kvlift._requests

    def assert_exact_hit(self, prompt, hit, params=None, **options):
        """A hit from the host tier answers exactly as one from the device. Returns that answer."""
        self.answer(prompt, params, **options)
        self.counted()
        reference = self.answer(prompt, params, **options)
        assert self.counted()["engine_tokens"] == hit
        answer, counted = self.replay(prompt, params, **options)
        assert counted["loaded_tokens[host]"] == counted["prompt_tokens_cached_by_source[host]"] == hit
        assert answer == reference
        self.assert_clean()
        return reference

    def assert_zeros_show(self, prompt, reference, params=None, group_id=None, **options):
        """The control: the same hit answers differently once the stored KV is zeroed."""
        self.workers("zero_store", group_id)
        answer, counted = self.replay(prompt, params, **options)
        assert counted["loaded_tokens[host]"]
        assert answer != reference


@contextmanager
def elsewhere(start, *arguments, **options):
    """An engine in another process. `send` it a method's name and arguments, and `recv` the result."""
    ours, theirs = Pipe()

    def serve():
        engine = start(*arguments, **options)
        theirs.send("ready")
        for method, *args in iter(theirs.recv, None):
            theirs.send(getattr(engine, method)(*args))

    process = get_context("fork").Process(target=in_child(serve))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with suppress(OSError):
            ours.send(None)
        process.join(30)
        process.kill()


def assert_close(answers, references, tolerance=1e-3):
    """For answers that were computed in other batches, and so rounded differently. The default suits float32."""
    for answer, reference in zip(answers, references, strict=True):
        assert [token for token, _ in answer] == [token for token, _ in reference]
        assert max(abs(a - b) for (_, a), (_, b) in zip(answer, reference, strict=True)) < tolerance
