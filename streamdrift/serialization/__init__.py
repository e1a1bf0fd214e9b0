"""The stored format of references, state and the internal topics.

``schemas``      what is stored: one record per class, with every field required
``binding``      which runtime class each record stands for
``migrations``   the records of earlier formats, and how each becomes the next
``codec``        values to bytes and back, whole or in content-addressed chunks
``framing``      the header with the format version and checksum, and compression
``content_ids``  ids that depend on values alone
"""
