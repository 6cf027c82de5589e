"""Which rows make which model: arguments, strided views, and chunks of models and of rows."""
