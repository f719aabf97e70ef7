"""Ways to hide known cells, so that fills can be scored against them."""
