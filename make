#!/usr/bin/env bash
# Runs one job in a virtual environment, which it first makes or brings up to date.
# PYTHON chooses the interpreter (3.11 or later), VENV the environment's folder, and JAX a version.
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv}

install() {
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --editable "$@" ${JAX:+"jax==$JAX"}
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
    .ci/package ;;
  benchmark)
    install ".[benchmark]"
    "$venv/bin/python" -m "benchmarks.${1:-speed}" "${@:2}" ;;
  *)
    echo "usage: ./make example [NAME [ARGS]] | test [PYTEST ARGS] | lint" >&2
    echo "       ./make docs | package | benchmark [NAME [ARGS]]" >&2
    exit 2 ;;
esac
