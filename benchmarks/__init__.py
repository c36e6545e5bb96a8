"""Timings and statistical studies. Run each as `python -m benchmarks.NAME`."""
