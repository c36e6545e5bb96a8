"""The stages of `infer`, a file for each."""
