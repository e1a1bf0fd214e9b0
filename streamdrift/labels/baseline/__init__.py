"""The relation between a model version's predictions and labels in the reference period."""
