"""Source names. A source is one input partition, named ``<stream>/<partition>``, such as ``events/3``."""


def is_label_source(source: str) -> bool:
    """Return whether ``source`` is a partition of the label stream, such as ``labels/0``."""
    return source.startswith("labels")
