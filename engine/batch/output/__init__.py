"""From results to a file of records that a later run can continue."""
