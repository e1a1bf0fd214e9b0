"""Sequential tests of recent traffic against the reference, and the lifecycle of their alarms."""
