"""The SGLang linker is ordered against the scheduler's stream and the model's by events alone."""

import pytest
import torch

from tests.support.sglang_linker import Linked, hashes

pytestmark = pytest.mark.gpu

DELAY = 20_000_000  # GPU cycles: about ten milliseconds


def stale_saves(linked, forward, rounds):
    """How often a save, offered while the model's stream was yet to write its pages, missed that write."""
    stale = 0
    for turn in range(1, rounds + 1):
        keys = hashes(turn, 4)
        transfers = linked.transfers(keys, range(4))
        with torch.cuda.stream(forward):
            torch.cuda._sleep(DELAY)
            linked.tensor[:, :, :4].view(torch.int16).fill_(turn)
        assert linked.linker.offload(transfers)
        assert linked.saved()
        forward.synchronize()
        linked.queue(keys, range(4, 8))
        assert linked.finish() == {"host": 64}
        stale += not (linked[range(4, 8)] == turn).all()
    return stale


def early_loads(linked, forward, rounds):
    """How often a load was overwritten by the step that last used its pages."""
    keys, early = hashes("a", 4), 0
    assert linked.save(keys, range(4))
    for _ in range(rounds):
        linked.queue(keys, range(4, 8))
        with torch.cuda.stream(forward):
            torch.cuda._sleep(DELAY)
            linked.tensor[:, :, 4:8].zero_()
        assert linked.finish() == {"host": 64}
        forward.synchronize()
        early += not torch.equal(linked[range(4, 8)], linked[range(4)])
    return early


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("faults", [stale_saves, early_loads])
def test_a_copy_waits_for_the_models_stream_and_fails_if_not_told_of_it(faults, told):
    forward = torch.cuda.Stream()
    with Linked("cuda", forward_stream=forward if told else None) as linked, torch.cuda.stream(torch.cuda.Stream()):
        assert bool(faults(linked, forward, 30)) != told


def test_a_save_waits_for_its_slots_without_holding_up_the_scheduler():
    with Linked("cuda", forward_stream=torch.cuda.Stream()) as linked:
        assert linked.save(hashes("warm", 4), range(4))
        (transfer,) = linked.transfers(keys := hashes("a", 4), range(8, 12))
        slots, transfer.device_indices = transfer.device_indices, torch.zeros_like(transfer.device_indices)
        torch.cuda.synchronize()
        with torch.cuda.stream(scheduler := torch.cuda.Stream()):
            torch.cuda._sleep(50 * DELAY)
            transfer.device_indices.copy_(slots)
            assert linked.linker.offload([transfer])
            assert not scheduler.query()
        assert linked.saved()
        linked.queue(keys, range(4, 8))
        assert linked.finish() == {"host": 64}
        assert torch.equal(linked[range(4, 8)], linked[range(8, 12)])


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("waits", [True, False])
def test_the_forward_pass_reads_each_layer_behind_its_own_event(page, waits, monkeypatch):
    monkeypatch.setattr("kvlift.transfer.cuda.group_transfer.MIN_LAYER_RANGE_BYTES", 16 << 20)
    forward, pages, layers = torch.cuda.Stream(), 4096 // page, 7
    with Linked("cuda", page, 2 * pages, layers, heads=16, forward_stream=forward, host_size="256MB") as linked:
        keys = hashes("a", pages)
        assert linked.save(keys, range(pages))
        target, counter = linked.tensor[:, :, pages:], linked.linker.layer_done_counter
        seen = torch.empty_like(target)
        seen[0] = target.zero_()[0]
        linked.queue(keys, range(pages, 2 * pages))
        torch.cuda.synchronize()
        with torch.cuda.stream(forward):
            # The delay holds the load back until all of the reads below are queued.
            torch.cuda._sleep(50 * DELAY)
        counter.set_consumer(index := linked.linker.start_layer_wise_loading())
        arrivals = counter.loads[index]._transfers[0].arrivals
        with torch.cuda.stream(forward):
            # The draft's layer is read after the target's last, with no wait of its own.
            for layer in range(layers):
                if waits and layer < counter.num_layers:
                    counter.wait_until(layer)
                seen[layer] = target[layer]
        assert not forward.query()
        assert linked.linker.finish_layer_wise_loading(index)
        forward.synchronize()
        assert len(set(arrivals.values())) == counter.num_layers == layers - 1
        assert torch.equal(target, linked.tensor[:, :, :pages])
        assert torch.equal(seen, target) == waits
