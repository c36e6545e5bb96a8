"""Summaries of populations and of independent runs."""
