"""--table: a finished job as CSV or Parquet, with a row for each output."""
