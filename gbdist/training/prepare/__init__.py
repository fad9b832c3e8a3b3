"""From a rank's raw rows to checked, encoded data sets on which all ranks agree."""
