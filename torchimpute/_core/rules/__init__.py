"""What always holds in a table, which fills and draws keep to."""
