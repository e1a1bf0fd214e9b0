"""Fitting of bins, seasonality and variances to the reference: a period of normal traffic."""
