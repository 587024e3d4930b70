"""Letting a request run while its last layers are still loading. This imports no vLLM.

Such a load is reported to vLLM early, in `finished_recving`. From the step at which the scheduler has heard that, any
request may hit its blocks. So the next forward pass waits for it: each layer for its own KV where vLLM has a hook for
that, and otherwise before the pass begins. Earlier steps can't read the blocks, and don't wait.

It is the compute stream that waits. The engine's thread blocks only until that layer's copy has been enqueued.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvlift.transfer.mover import DeviceError
from kvlift.worker.loading import Loading, make_stream_wait


class LayerOrder(NamedTuple):
    """A rank's KV tensors have layer ids from 0 on, in the order in which they load."""

    num_layers: int
    hooked: Mapping[str, int]
    """By name, the id of each of the model's layers that calls `wait_for_layer_load` before it reads its KV."""
    unhooked: Sequence[int]
    """The ids that the model may read with no such call. Those in neither field are read only by a drafter."""

    @property
    def can_hide_load(self) -> bool:
        """False if a step would have to wait for nearly all of a load before it begins."""
        return bool(self.hooked) and max(self.unhooked, default=-1) < min(self.hooked.values())


class StepReads(NamedTuple):
    """What the scheduler tells the ranks about a step."""

    received_requests: Sequence[str] = ()
    """The requests whose loads vLLM has taken for finished since the step before."""
    has_forward: bool = False
    copies_blocks: bool = False
    """vLLM copies some blocks, with all their layers, before the forward pass."""


class LoadOverlap:
    """For the engine's own thread. Call the methods of a step in the order in which they stand here.

    They raise `DeviceError`, which ends the engine, if a load has failed after it was reported. Its chunks are checked
    and leased by then, so that takes a failing GPU, or an exception in the thread that enqueues the later layers.
    """

    def __init__(self, layers: LayerOrder) -> None:
        self.layers = layers
        self._reported: list[tuple[str, Loading]] = []
        """The loads that the scheduler has not heard of yet, each with its request's id."""
        self._received: list[Loading] = []
        """The loads whose blocks a step may read, and that no step has waited for."""
        self._has_forward = False
        self._graph_mode: Hashable | None = None
        self._called_hooks: set[str] = set()
        self._modes_with_hooks: set[Hashable] = set()
        """Whether hooks run depends on the CUDA graph mode and on how the model was compiled, so it is observed."""

    def add(self, request_id: str, loading: Loading) -> None:
        """Follow a load by layer that is reported in this step, before its end. It must be one that `is_all_locked`."""
        self._reported.append((request_id, loading))

    def begin_step(self, reads: StepReads) -> None:
        self._has_forward = reads.has_forward
        if self._reported:
            self._receive(reads.received_requests)
        if reads.copies_blocks:
            self._wait_for_all()
        if reads.has_forward and self._received:
            self._wait_for_layers(self.layers.unhooked)

    def begin_forward(self, graph_mode: Hashable | None) -> None:
        """`graph_mode` is None if the step replays a full CUDA graph, in which no hook runs."""
        self._graph_mode = graph_mode
        self._called_hooks.clear()
        if self._has_forward and graph_mode not in self._modes_with_hooks:
            self._wait_for_all()

    def begin_layer(self, name: str) -> None:
        self._called_hooks.add(name)
        if self._received and name in self.layers.hooked:
            self._wait_for_layers([self.layers.hooked[name]])

    def end_forward(self) -> None:
        if not self._has_forward:
            return
        # A drafter comes next, and may have a full graph of its own.
        self._wait_for_all()
        if self._graph_mode is not None and self._called_hooks.issuperset(self.layers.hooked):
            self._modes_with_hooks.add(self._graph_mode)

    def _receive(self, request_ids: Sequence[str]) -> None:
        unreceived = []
        for request_id, loading in self._reported:
            if loading.done():
                if not loading.result().tokens:
                    raise DeviceError("the GPU has failed a load that vLLM already relies on")
            elif request_id in request_ids:
                self._received.append(loading)
            else:
                unreceived.append((request_id, loading))
        self._reported = unreceived

    def _wait_for_layers(self, layer_ids: Iterable[int]) -> None:
        for layer_id in layer_ids:
            for loading in self._received:
                make_stream_wait(loading, layer_id)

    def _wait_for_all(self) -> None:
        while self._received:
            make_stream_wait(self._received.pop())
