"""Which rows make which model: argument checks, strided views, batch chunks and row chunks."""
