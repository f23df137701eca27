"""Keeps every test, and the processes that it starts, away from the user's tuning file and from the Hub's kernels."""

import os
import tempfile

_cache = tempfile.TemporaryDirectory(prefix="blockscale-")
os.environ["BLOCKSCALE_CACHE"] = _cache.name
os.environ["USE_HUB_KERNELS"] = "NO"
