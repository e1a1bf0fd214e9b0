"""The join of predictions and labels by id."""
