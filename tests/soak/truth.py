"""What every block must hold. It follows from the weights, the salt and the tokens, so any process can check a load."""

import random
import time
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch

from tests.support.kv import bits, gaussian

BLOCK, CHUNK, LONGEST = 16, 64, 96 * 64
CHATS_A_SECOND, OLDEST_SECONDS = 1.5, 40
SALTS = (None, "alice", None, "bob", "carol")


class Turn(NamedTuple):
    tokens: np.ndarray
    salt: str | None
    session_id: str


def next_turn(rng):
    """A turn of a chat that a model's other clients have too. Its age decides which tier is likely to hold it."""
    age = (OLDEST_SECONDS + 1) ** rng.random() - 1
    number = int((time.monotonic() - age) * CHATS_A_SECOND)
    # A few are larger than host memory.
    length = LONGEST if number % 50 == 0 else random.Random(number).randrange(3 * CHUNK, 16 * CHUNK)
    tokens = np.arange(rng.randint(length // 2, length), dtype="<u4")
    tokens[:CHUNK] += number % 4
    tokens[CHUNK:] ^= number
    # A few come from another tenant, who must not get the chat's KV.
    salt = rng.choice(SALTS) if rng.random() < 0.05 else SALTS[number % len(SALTS)]
    return Turn(tokens, salt, f"chat {number}")


class Pages:
    """One group's or one rank's blocks. A `seed` names the weights and the salt."""

    def __init__(self, name, blocks, layers, slate):
        self.tensor = torch.zeros((layers, 2, blocks, BLOCK, 1, 64), dtype=torch.bfloat16)
        self._name, self._slate = name, slate
        self._blocks = np.moveaxis(bits(self.tensor).numpy(), 2, 0)
        # A bell curve, since random bits would never be packed.
        noise = bits(gaussian((1 << 18,))).numpy()
        self._windows = np.lib.stride_tricks.sliding_window_view(noise, self._blocks[0].size)

    def compute(self, seed, tokens, table, which):
        self._blocks[[table[n] for n in which]] = self._truth(seed, tokens, which)

    def spoil(self, blocks):
        self._blocks[blocks] = -1

    def check(self, seed, tokens, table, which):
        found, truth = self._blocks[[table[n] for n in which]], self._truth(seed, tokens, which)
        self._slate.checked_bytes += found.nbytes
        if wrong := np.count_nonzero(found.view(np.uint8) != truth.view(np.uint8)):
            self._slate.wrong_bytes += wrong
            print(f"{wrong} wrong bytes in the blocks {which} of {self._name}, for {tokens[:: CHUNK // 2]}")

    def _truth(self, seed, tokens, which):
        running, labels = blake2b(f"{self._name} {seed}".encode(), digest_size=16), bytearray()
        for block in range(which.stop):
            running.update(tokens[block * BLOCK : (block + 1) * BLOCK])
            labels += running.digest()
        labels = np.frombuffer(labels, np.uint64).reshape(-1, 2)[which.start :]
        truth = self._windows[labels[:, 0] % len(self._windows)]
        truth[:, :8] = labels.view(np.int16)
        return truth.reshape(-1, *self._blocks.shape[1:])
