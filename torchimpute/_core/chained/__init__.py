"""Chained equations (van Buuren, 2007), which draw each gap anew given the rest of its row."""
