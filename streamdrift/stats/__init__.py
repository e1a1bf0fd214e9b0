"""Statistical primitives on plain arrays, shared by the feature and label pipelines."""
