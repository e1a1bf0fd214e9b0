"""The schemas of format 1, as release 0.1.0 wrote it. Never change what they accept.

Each field has the name that format 2 gave it, and ``field(name=...)`` holds the name in the stored bytes.
"""
