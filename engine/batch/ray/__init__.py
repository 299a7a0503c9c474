"""Jobs on Ray, and the engine in a Ray Data pipeline."""
