"""Challengers that measure the gain of retraining, the retrain policy, and the requests that it publishes."""
