"""`infer`: a posterior and its evidence, with an error bar, from one call."""
