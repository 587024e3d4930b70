"""Which of a request's chunks are saved: all that a later hit could need, as soon as they are computed."""

from collections.abc import Sequence

from kvlift.core.groups import KVGroupSpec
from kvlift.core.jobs import GroupChunks
from kvlift.scheduler.block_tables import blocks_of, chunks_to_save
from kvlift.scheduler.job_tracker import JobTracker, RequestChunks
from kvlift.scheduler.request import RequestState, StateBlock


class SavePolicy:
    def __init__(self, groups: Sequence[KVGroupSpec], jobs: JobTracker, max_chunks: int) -> None:
        self._groups = groups
        self._jobs = jobs
        self._max_chunks = max_chunks
        self._chunk_tokens = groups[0].chunk_tokens
        self._has_state = any(group.is_state for group in groups)

    def hit_lengths(self, request: RequestState, final_tokens: int, states: Sequence[StateBlock]) -> Sequence[int]:
        """The lengths, in chunks and ascending, at which a later hit on this request's KV could end."""
        if request.is_outdated:
            return ()
        num_tokens = min(final_tokens, request.engine_request.max_save_tokens)
        longest = min(num_tokens // self._chunk_tokens, self._max_chunks)
        if not self._has_state:
            return range(1, longest + 1)
        state_ends = [state.num_tokens for state in states if state.num_tokens % self._chunk_tokens == 0]
        lengths = {end // self._chunk_tokens for end in state_ends} or {request.saved_chunks}
        return sorted(length for length in lengths if 0 < length <= longest)

    def take_new_chunks(
        self,
        request: RequestState,
        hit_lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        states: Sequence[StateBlock],
    ) -> list[RequestChunks]:
        """Return what hits of these lengths need and nobody has saved, and mark it as saved."""
        digests = request.prefix.digests(hit_lengths[-1])
        request.saved_chunks = max(request.saved_chunks, hit_lengths[-1])
        parts = []
        for group_id, (spec, block_table) in enumerate(zip(self._groups, block_tables, strict=True)):
            is_saved = request.is_saved(group_id, hit_lengths[-1])
            state_blocks = self._state_blocks(group_id, states)
            if spec.is_state:
                last_chunks = [length - 1 for length in hit_lengths]
                chunks = [chunk for chunk in last_chunks if chunk in state_blocks and not is_saved[chunk]]
            else:
                chunks = chunks_to_save(spec, block_table, is_saved, hit_lengths)
            for chunk in chunks:
                is_saved[chunk] = True
            # Another request with the same prefix may be saving them right now.
            chunks = [chunk for chunk in chunks if (group_id, digests[chunk]) not in self._jobs.saving]
            if not chunks:
                continue
            if spec.is_state:
                block_ids = [state_blocks[chunk] for chunk in chunks]
            else:
                block_ids = blocks_of(spec, block_table, chunks)
            group = GroupChunks(group_id, [digests[chunk] for chunk in chunks], block_ids, request.context)
            parts.append(RequestChunks(request, chunks, group))
        return parts

    def _state_blocks(self, group_id: int, states: Sequence[StateBlock]) -> dict[int, int]:
        """For each chunk at whose end the engine has kept this group's state, that state's block."""
        return {
            state.num_tokens // self._chunk_tokens - 1: state.block_id
            for state in states
            if state.group_id == group_id and state.num_tokens % self._chunk_tokens == 0
        }
