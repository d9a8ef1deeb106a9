"""The error for a task that a part of the model cannot do."""


class Unsupported(ValueError):
    """This kernel or inference method cannot do the task. The message names one that can."""
