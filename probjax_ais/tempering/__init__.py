"""Tempered SMC and AIS: one reweight, resample, move step."""
