#!/usr/bin/env bash
# Runs one job in a virtual environment, which it first makes or brings up to date.
# PYTHON chooses another interpreter than that of .python-version, and VENV the environment's folder.
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv}
python=${PYTHON:-python$(<.python-version)}

install() {
  local wanted
  wanted=$("$python" --version) || { echo "Install $python, or set PYTHON." >&2; exit 1; }
  if [ "$("$venv/bin/python" --version 2>&1)" != "$wanted" ]; then
    [ ! -e "$venv/pyvenv.cfg" ] || rm -r "$venv"  # It was made by another Python.
    "$python" -m venv "$venv"
  fi
  "$venv/bin/pip" install --quiet --editable "$@"
}

job=${1:-}
shift || true
case $job in
  example)
    install ".${1:+[examples]}"
    "$venv/bin/python" "docs/examples/${1:-regression}.py" "${@:2}" ;;
  test)
    install ".[test]"
    "$venv/bin/pytest" "$@" ;;
  lint)
    install ".[lint]"
    "$venv/bin/ruff" check .
    "$venv/bin/ruff" format --check .
    "$venv/bin/mypy"
    "$venv/bin/lint-imports" --no-cache ;;
  docs)
    install ".[docs]"
    "$venv/bin/sphinx-build" --quiet --fail-on-warning --fresh-env docs site ;;
  package)
    PYTHON=$python .ci/package ;;
  benchmark)
    install ".[benchmark]"
    "$venv/bin/python" -m "benchmarks.${1:-speed}" "${@:2}" ;;
  *)
    echo "usage: ./make example [NAME [ARGS]] | test [PYTEST ARGS] | lint" >&2
    echo "       ./make docs | package | benchmark [NAME [ARGS]]" >&2
    exit 2 ;;
esac
