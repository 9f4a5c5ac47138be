#!/usr/bin/env bash
# Installs each package into a clean environment outside the checkout, and tries it there.
#   test_packages.sh             builds the sdist, a wheel from it, and the last commit through git
#   test_packages.sh OPTION...   builds only the wheel, from the checkout, with these -C options
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check() {
  echo "Installing $1"
  .venv/bin/python -m venv --clear --without-pip "$work/env"
  .venv/bin/pip --python "$work/env/bin/python" install --quiet --no-compile "$1"
  (cd "$work" && env/bin/python -I "$root/scripts/check_installed.py")
}

build=(uv build --quiet --python .venv/bin/python --out-dir "$work/dist")
"${build[@]}" --no-build-isolation --sdist
missing=$(comm -23 <(git ls-files | sort) <(tar -tf "$work"/dist/*.tar.gz | cut -d/ -f2- | sort))
if [[ -n $missing ]]; then
  echo "error: the sdist lacks $missing" >&2
  exit 1
fi

if (($# > 0)); then
  "${build[@]}" --no-build-isolation --wheel "$@"
  check "$work"/dist/*.whl
else
  "${build[@]}" --wheel "$work"/dist/*.tar.gz
  check "$work"/dist/*.whl
  check "$work"/dist/*.tar.gz
  check "git+file://$root"
fi
