"""A model's name, and how it comes to cover the other hosts and the split into ranks."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import torch.distributed

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class ModelName:
    current: str
    former: str | None
    """Its name in release 07e2d2f, if the KV that was stored under that is known to be this model's."""
    parts: dict[str, object]
    """What `current` is made of, for operators to compare."""
    leaves_weights_to_epoch: bool
    """If so, the name doesn't tell the weights from others, and the epoch must always hold their fingerprint."""


def name_on_all_hosts(own_name: ModelName, process_group: Any, logs_differences: bool) -> ModelName:
    """Each host reads its own files and flags, but a rank's KV depends on those of all. So this name covers them all.

    Hosts that agree keep the name that one host would give the model. All ranks of the group must call this.
    """
    names = [own_name] * process_group.size()
    torch.distributed.all_gather_object(names, own_name, group=process_group)
    digests = [sha256(name.current.encode()).hexdigest() for name in names]
    if len(set(digests)) == 1:
        # A former name covers the files' times. If those differ, a host may have had other weights back then.
        has_one_former_name = len({name.former for name in names}) == 1
        return own_name if has_one_former_name else replace(own_name, former=None)

    different_parts = _different_parts(names)
    if logs_differences:
        log.warning(
            "kvlift: the hosts differ in %s, so KV is shared only with engines whose hosts differ in the same way",
            ", ".join(different_parts),
        )
    return ModelName(
        current=json.dumps(digests),
        former=None,
        parts=own_name.parts | different_parts,
        leaves_weights_to_epoch=any(name.leaves_weights_to_epoch for name in names),
    )


def name_with_sizes(name: ModelName, **sizes: int) -> ModelName:
    """Keep parallel sizes apart whose shards would have the same keys, as with MLA.

    Even size 1 is added: the name without a size may be the former one, whose chunks any other size would adopt.
    """
    return replace(name, current=json.dumps([name.current, *sizes.values()]), parts=name.parts | sizes)


def name_with_expert_split(name: ModelName, split: Mapping[str, int]) -> ModelName:
    """`split` has the settings that divide experts and MLPs among ranks otherwise than attention, if there are any.

    Such an engine adopts no chunks of its former name, since an engine with any other split may have saved them.
    """
    if not split:
        return name
    return replace(name, current=json.dumps([name.current, {**split}]), former=None, parts={**name.parts, **split})


def _different_parts(names: Sequence[ModelName]) -> dict[str, object]:
    """Each rank's value, for the parts in which these names differ."""
    different_parts: dict[str, object] = {}
    for label in sorted({label for name in names for label in name.parts}):
        values = [name.parts.get(label) for name in names]
        if any(value != values[0] for value in values):
            different_parts[label] = values
    return different_parts
