"""Between text and tokens: chat templates, tokenizing, detokenizing and stops."""
