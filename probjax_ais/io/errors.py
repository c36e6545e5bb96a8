"""The error of all that is stored."""


class CheckpointError(RuntimeError):
    """A checkpoint or saved result could not be written, is damaged, or is of another problem.

    It is also raised if another job is using the folder. What was stored is left as it was.
    """
