"""The arithmetic of the models. A family's file, in numoe.checkpoint.families, says which of it a model uses."""
