"""A script for release 07e2d2f's code, which saves a `former_names.Engine`'s KV under each of some models' names.

Usage: python released_engine.py SOURCE INPUTS, where INPUTS is a file from `former_names.save_with_release`.
"""

import sys

import torch
from kvlift.cache.shares import Share, crew_for
from kvlift.planner import Lane, Rule

import kvlift
from kvlift.config import load_settings

assert kvlift.__file__.startswith(sys.argv[1])
kv, digests, models, settings = torch.load(sys.argv[2], weights_only=False)
group = kvlift.Group(kv, "block head token dim", block_size=32)
engines = []
for model in models:
    share = Share(0, Lane(Rule(64, 32, None)), group, model, "", True)
    crew = crew_for([share], load_settings({"host_size": "4MB", **settings}), f"{model} on 0", model, None, 1)
    engines.append((share, crew))
    settings = {"store": crew.link.path}
for share, crew in reversed(engines):
    assert crew.saver.save_runs([share.run_at(digests, torch.arange(kv.shape[1]).numpy())], None)
    crew.link.flush()
    crew.close()
