"""The base class of stored schemas."""

import msgspec
import numpy as np

# Stored as its dtype, its shape, and either its bytes or the names of the chunks that hold them.
StoredArray = np.ndarray


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """A MessagePack map. No field may have a default, so a missing field is an error, like an unknown one."""
