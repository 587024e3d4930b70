"""Going through a whole bucket for the chunks that a clear covers, to delete or only to count them."""

import time

from kvlift.tiers.object_store.names import digits_at, marked_spaces
from kvlift.tiers.object_store.objects import ChunkObjects
from kvlift.tiers.tier import ClearScope, UpkeepUnfinished

ROUND_SECONDS = 10.0
PARALLEL_FOLDERS = 16


class BucketWipe:
    def __init__(self, objects: ChunkObjects, scope: ClearScope, depth: int, deletes: bool) -> None:
        """The bucket is listed by its folders at `depth`."""
        self.scope = scope
        self.deletes = deletes
        self.num_chunks = 0
        self._objects = objects
        self._folders_left = digits_at(depth)
        self._spaces: set[str] | None = None

    def run(self) -> None:
        """This waits for the service. If it raises, the next call goes on where it stopped."""
        deadline = time.monotonic() + ROUND_SECONDS
        if self.scope.spaces is not None:
            self._spaces = marked_spaces(self._objects.list_markers(), self.scope.models)
            self._spaces.update(space.hex() for space in self.scope.spaces)
        while self._folders_left:
            if time.monotonic() > deadline:
                raise UpkeepUnfinished
            self.num_chunks += sum(self._objects.threads.map(self._wipe_folder, self._folders_left[:PARALLEL_FOLDERS]))
            del self._folders_left[:PARALLEL_FOLDERS]

    def _wipe_folder(self, digits: str) -> int:
        names = self._objects.names
        tags = set(map(names.tenant_tag, self.scope.tenants or ()))
        covered = []
        for chunk in self._objects.list_chunks(digits):
            is_in_spaces = self._spaces is None or chunk.parts.space in self._spaces
            is_of_tenants = self.scope.tenants is None or names.tenant_tag_in(chunk.parts) in tags
            if is_in_spaces and is_of_tenants:
                covered.append(chunk.name)
        if self.deletes:
            self._objects.bucket.delete(covered)
        return len(covered)
