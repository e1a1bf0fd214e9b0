"""Label delays, and the corrections that keep them from looking like drift."""
