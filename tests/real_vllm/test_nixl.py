"""A prefill and a decode engine that hand KV over through NIXL, each with kvlift attached as `kvlift run` does it.

NIXL's UCX listens on every interface, so this needs a network namespace of its own.
"""

import json
import os
from functools import partial

import pytest

from kvlift.engines.vllm.launch import FLAG, attach
from tests.real_vllm.engine import C, Engine, elsewhere, in_child, sampling
from tests.support.engines import free_port
from tests.support.real_engines import tokens

pytestmark = [pytest.mark.fleet, pytest.mark.cpu]

HIT = 4 * C
PROMPT = tokens(HIT + 9)


def beside_nixl(role):
    """An engine's options. Call this in its own process."""
    os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1", VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()))
    nixl = {"kv_connector": "NixlConnector", "kv_role": role}
    _, joined = attach([FLAG, json.dumps(nixl)], {"host_size": "128MB"})
    return {"kv_transfer_config": json.loads(joined)}


class Prefiller:
    def __init__(self, start):
        self._engine = start(**beside_nixl("kv_producer"))

    def prefill(self):
        """Returns the `kv_transfer_params` that a proxy passes on to the decode engine."""
        params = sampling(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
        (output,) = self._engine.llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        return output.kv_transfer_params

    def finish(self):
        """Wait until NIXL and kvlift have let all blocks go. Returns the counters that the request moved."""
        self._engine.assert_clean()
        return self._engine.counted()

    def forget(self):
        self._engine.forget()

    def zero_store(self):
        self._engine.workers("zero_store")


class Pair:
    """The decode engine is in this process."""

    def __init__(self, pipe, decoder):
        assert pipe.recv() == "ready"
        self.decoder = decoder
        self._pipe = pipe

    def on_prefiller(self, method):
        self._pipe.send((method,))
        return self._pipe.recv()

    def decode(self, **changed_params):
        """Prefill the prompt, and decode it on an empty device. Returns the answer and the decoder's counters."""
        transfer_params = self.on_prefiller("prefill") | changed_params
        answer, counted = self.decoder.replay(PROMPT, sampling(extra_args={"kv_transfer_params": transfer_params}))
        self.decoder.assert_clean()
        return answer, counted


@pytest.mark.parametrize("kind", ["window", "mtp"])
@in_child
def test_the_prefillers_host_hit_reaches_the_decoder(models, tmp_path, kind):
    """A model with two groups, and one whose two MTP layers make NIXL cut the prefiller's prompt short."""
    from tests.real_vllm.drafters import DraftingEngine, token_ids, write_checkpoints

    if kind == "mtp":
        in_child(write_checkpoints)(tmp_path, "mtp", num_layers=2)
        start = partial(DraftingEngine, tmp_path)
    else:
        start = partial(Engine, models[kind])

    with elsewhere(Prefiller, start) as pipe:
        pair = Pair(pipe, start(**beside_nixl("kv_consumer")))
        pair.decode()
        assert pair.on_prefiller("finish")["missed_tokens[absent]"] == HIT
        # The decoder has saved what NIXL gave it.
        own_hit, counted = pair.decoder.replay(PROMPT)
        assert counted["loaded_tokens[host]"] == HIT

        reference, _ = pair.decode()
        assert pair.on_prefiller("finish")["engine_tokens"] == HIT
        assert token_ids(own_hit) == token_ids(reference)

        pair.on_prefiller("forget")
        answer, counted = pair.decode()
        assert pair.on_prefiller("finish")["loaded_tokens[host]"] == HIT
        assert counted["prompt_tokens_by_source[external_kv_transfer]"] > HIT
        assert answer == reference

        # The control. The decoder's own store is still good, but NIXL is asked first.
        pair.on_prefiller("zero_store")
        pair.on_prefiller("forget")
        answer, _ = pair.decode()
        assert pair.on_prefiller("finish")["loaded_tokens[host]"] == HIT
        assert answer != reference

        # NIXL's read fails, as if the prefiller's lease had run out, and the decoder computes the prompt itself.
        answer, counted = pair.decode(remote_blocks_expiry_time=-1e9)
        assert counted["prompt_tokens_by_source[local_compute]"] == len(PROMPT)
        assert token_ids(answer) == token_ids(reference)
        pair.decoder.assert_zeros_show(PROMPT, own_hit)
