"""The schemas of the current format. Each is documented on the runtime class that ``@stored_as`` binds to it.

A change here changes the stored bytes, so the migration from the previous format must follow it.
"""
