"""The only package that imports Ray."""

import os
import sys

# Ray reads these when it is imported. Without a cluster to join, it must stay on this machine.
if "ray" not in sys.modules:
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if not os.environ.get("RAY_ADDRESS"):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
