"""An engine with an LRU prefix cache like vLLM's, a real `OffloadScheduler` and a `DirectStore`.

A block holds a label for its prefix, and a stored chunk holds its blocks' labels. Each is checked when it is read.
"""

import socket
from collections import Counter, OrderedDict
from hashlib import sha256
from itertools import count

from kvlift import protocol
from kvlift.client.base import StoreClient
from kvlift.core.groups import NO_BLOCK, GroupShard, KVGroupSpec
from kvlift.core.places import PAGE, PLACE
from kvlift.scheduler import OffloadScheduler
from kvlift.store.connection import ClientConnection
from tests.support.direct_store import HEADER, context_of

SPEC = KVGroupSpec(chunk_tokens=2, block_size=1)
LABEL_BYTES = 16
LABELS_OFFSET = 1024


def label_of(tokens):
    return sha256(repr(tokens).encode()).digest()[:LABEL_BYTES]


class Client(StoreClient):
    is_up, lower_tiers = True, ()

    def __init__(self, store):
        self.handler = store._handler
        self.connection = ClientConnection(socket.socket(socket.AF_UNIX), operator_only=False)

    def send(self, request):
        return self.handler.handle(self.connection, request)

    def start_lookup(self, keys, context, lookback_chunks, probe_spaces=()):
        return self.send(protocol.LookupRequest(keys, context))

    def poll_lookup(self, tier_flags):
        return tier_flags

    def poll(self):
        pass

    def gauges(self):
        self.send(protocol.GaugesRequest(after_others=True))
        self.connection.queued_replies.clear()
        return self.handler.next_turn_replies.pop().make_reply()

    def close(self):
        self.handler.forget(self.connection)
        self.connection.sock.close()


class Request:
    may_load, max_save_tokens = True, 1 << 20

    def __init__(self, tokens, context):
        self.tokens, self.context, self.num_prompt_tokens = tokens, context, len(tokens)
        self.on_saved = self.on_closed = lambda *_: None

    def digests(self, epoch):
        return (label_of((epoch, self.context.tenant, self.tokens[:end])) for end in count(2, 2))


class PooledEngine:
    def __init__(self, store, num_blocks, space=bytes(16), run="run", role="both"):
        self.store, self.space = store, space
        self.client, self.rank = Client(store), Client(store)
        self.rank.send(protocol.ModelNameRequest([space], "model"))
        self.rank.send(protocol.IntroduceRequest(run, "cpu", {}))
        self.client.send(protocol.IntroduceRequest(run, "scheduler", {}))
        self.margin_blocks = num_blocks // 8
        self.free = OrderedDict.fromkeys(range(num_blocks))
        self.uses, self.labels, self.stamps, self.cached = Counter(), {}, {}, {}
        self.saves = Counter()
        """How often each key has been copied to the store."""
        self.fails_saves = self._has_loaded = False
        self._names = count()
        shards = [GroupShard(group_id=0, spec=SPEC, space=space)]
        self.scheduler = OffloadScheduler([SPEC], shards, 1, self.client, self, free_blocks=self, role=role)

    @property
    def num_free_blocks(self):
        return len(self.free)

    def hold(self, blocks):
        for block in blocks:
            self.free.pop(block, None)
        self.uses.update(blocks)

    def release(self, blocks):
        for block in blocks:
            self.uses[block] -= 1
            if not self.uses[block]:
                self.free[block] = None
                self.free.move_to_end(block, last=block in self.stamps)

    def eviction_order(self):
        return iter(self.free)

    def stamp(self, blocks):
        stamps = [*map(self.stamps.get, blocks)]
        return None if None in stamps else stamps

    def has_stamp(self, blocks, stamp):
        return self.stamp(blocks) == stamp

    def evict_first(self, blocks):
        for block in filter(self.free.__contains__, reversed(blocks)):
            self.free.move_to_end(block, last=False)

    def keys_of(self, tokens, salt=None):
        digests = Request(tokens, context_of(salt)).digests("")
        return [self.space + next(digests) for _ in range(len(tokens) // 2)]

    def serve(self, tokens, context=None, hints=None):
        """One request from start to end. Return how many tokens it has hit, here or in the store."""
        context = context or context_of(None)
        name, scheduler = str(next(self._names)), self.scheduler
        labels = [label_of((context.tenant, tokens[: end + 1])) for end in range(len(tokens))]
        scheduler.add_request(name, Request(tokens, context), len(tokens) - 1, hints)
        attempts = (self._admit(name, labels) for _ in range(10))
        table = next(table for table in attempts if table is not None)
        hit = len(table)
        assert [self.labels[block] for block in table] == labels[:hit]
        while len(self.free) < len(tokens) - hit:
            self.step()
        table += self.allocate(len(tokens) - hit)
        for block, label in zip(table[:-1], labels, strict=False):
            self.labels[block] = label
            self.cached[label] = block
            self.stamps.setdefault(block, object())
        scheduler.on_step(name, hit, len(tokens) - 1, lambda: [table])
        scheduler.finish_request(name, len(tokens) - 1, lambda: [table])
        self.release(table[::-1])
        self.drain()
        return hit

    def allocate(self, num_blocks):
        blocks = [*self.free][:num_blocks]
        assert len(blocks) == num_blocks
        self.hold(blocks)
        for block in blocks:
            self.stamps.pop(block, None)
            label = self.labels.pop(block, None)
            if self.cached.get(label) == block:
                del self.cached[label]
        return blocks

    def evict_unannounced(self, num_blocks):
        """As a running request does that outruns the second saves."""
        self.release(self.allocate(num_blocks))

    def reset_prefix_cache(self):
        self.evict_unannounced(len(self.free))
        self.scheduler.on_prefix_cache_reset()

    def drain(self):
        while self.step():
            pass

    def step(self):
        """Return whether there was any job."""
        jobs = self.scheduler.take_jobs(step_tokens=0)
        for load in jobs.loads:
            self._has_loaded = self._load(load.groups[0], load.context)
            self.scheduler.report_job(load.job_id, self._has_loaded)
        if jobs.save:
            self.scheduler.report_job(jobs.save.job_id, not self.fails_saves and self._save(jobs.save.groups))
        self.store.settle()
        self.scheduler.on_store_gauges(self.client.gauges())
        return bool(jobs.loads or jobs.save)

    def close(self):
        self.client.close()
        self.rank.close()

    def _admit(self, name, labels):
        """Return the blocks of the request's hit, or None if it must try again."""
        table = [*map(self.cached.get, labels[:-1]), None]
        del table[table.index(None) :]
        num_loaded = self.scheduler.lookup(name, len(table), len(labels) - 1)
        if num_loaded is None:
            self.step()
            return None
        self.hold(table)
        if not num_loaded:
            return table
        table += self.allocate(num_loaded)
        self.scheduler.schedule_load(name, num_loaded, [table])
        self.step()
        if not self._has_loaded:
            self.release(table[::-1])
            return None
        return table

    def _load(self, group, context):
        for index, digest in enumerate(group.digests):
            while not (reply := self.rank.send(protocol.FetchRequest([self.space + digest], None, context))).places:
                self.rank.send(protocol.ReleaseRequest(reply.lease))
                if reply.gone:
                    return False
                self.store.settle()
            start = PAGE * PLACE.unpack(reply.places)[0] + LABELS_OFFSET
            for block in group.block_ids[2 * index : 2 * index + 2]:
                if block != NO_BLOCK:
                    self.labels[block] = self.store.arena[start : start + LABEL_BYTES]
                start += LABEL_BYTES
            self.rank.send(protocol.ReleaseRequest(reply.lease, loaded=True))
        return True

    def _save(self, groups):
        chunks = {
            self.space + digest: (group.block_ids[2 * index : 2 * index + 2], group.context)
            for group in groups
            for index, digest in enumerate(group.digests)
        }
        lease = self.rank.send(protocol.LeaseRequest([*chunks])).lease
        keys = [key for key in chunks if key not in self.store.index.keys]
        reserve = protocol.ReserveRequest(lease, keys, [PAGE] * len(keys), PAGE, [chunks[key][1] for key in keys])
        places = [*PLACE.iter_unpack(self.rank.send(reserve).places)]
        for key, place in zip(keys, places, strict=False):
            self.saves[key] += 1
            HEADER.pack_into(self.store.arena, PAGE * place[0], PAGE, key)
            start = PAGE * place[0] + LABELS_OFFSET
            self.store.arena[start : start + 2 * LABEL_BYTES] = b"".join(map(self.labels.get, chunks[key][0]))
        self.rank.send(protocol.CommitRequest(lease))
        return len(places) == len(keys)
