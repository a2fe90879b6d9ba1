"""The only package that imports Ray."""

import os

# Ray reads these when it is imported. Without a cluster to join, it must stay on this machine.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
if not os.environ.get("RAY_ADDRESS"):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
