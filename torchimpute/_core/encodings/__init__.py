"""From columns to the features that estimators work on, and back."""
