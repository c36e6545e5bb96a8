"""Format 1, turned into format 2 as it is read.

This package is frozen: it describes the release that wrote format 1, and must not follow renames.
"""

from probjax_ais.io.format_1.migration import migrate_checkpoint, migrate_tree

__all__ = ["migrate_checkpoint", "migrate_tree"]
