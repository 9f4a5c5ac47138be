"""From a model's files to its graph: checkpoint readers, and a file for each architecture."""
