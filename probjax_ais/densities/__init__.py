"""What a move sees: paths, weighted terms and supports."""
