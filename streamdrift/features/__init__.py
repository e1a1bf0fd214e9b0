"""The monitors of the feature pipeline: distributions, predictions and traffic volume."""
