"""What has to be measured before a model can be built: ranges, scales, lengths and laws."""
