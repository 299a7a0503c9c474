# Always the likeliest token: for extraction, classification and comparing engines.
temperature: 0
