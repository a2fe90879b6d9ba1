#!/usr/bin/env bash
# A one-machine Ray cluster on loopback, to try `ray job submit`. It runs until Ctrl-C; arguments go to `ray start`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH"
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

# Ray needs a token. Unless there is one, this makes ~/.ray/auth_token, where `ray job submit` finds it too.
ray get-auth-token --generate >/dev/null

# A Ray head asks the cloud metadata address where it runs unless $HOME holds this file. So it gets a scratch home,
# and is told where the real one keeps its credentials and models.
scratch="$(mktemp -d)"
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
for folder in .aws .cache .ray deo-ray; do
  ln -s "$HOME/$folder" "$scratch/$folder"
done
mkdir -p "$HOME/.cache" "$HOME/deo-ray"
HOME="$scratch" exec ray start --head --block --node-ip-address=127.0.0.1 --dashboard-host=127.0.0.1 "$@"
