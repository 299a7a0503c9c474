"""From a file to rows. A reader streams entries: a row's fields, or why it has none."""
