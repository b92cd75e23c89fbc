"""Writers for exports, tars and review batches."""
