"""Layouts: how the rows of a table make a batch of models, by groups, by rolling windows or by a scan of columns."""
