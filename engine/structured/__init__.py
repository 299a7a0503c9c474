"""json_schema, regex and choices: from a constraint to the sampler's bitmask."""
