#!/usr/bin/env bash
# Install the wheel, and then the committed tree from a git URL, and run the demonstration outside the checkout.
# Dependencies come from the current Python, so that PyTorch is not downloaded twice more.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m pip wheel --quiet --no-deps --wheel-dir wheels "$repository"
for source in "$(echo wheels/*.whl)" "git+file://$repository"; do
  python3 -m venv --clear venv
  venv/bin/pip install --quiet --no-deps "$source"
  echo "$packages" > "$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/dependencies.pth"
  venv/bin/python -c 'import kernel_contract, sys; assert kernel_contract.__file__.startswith(sys.prefix)'
  venv/bin/kcontract demo | grep -E '^(pass|violation) \('
  echo "ok: $source"
done
