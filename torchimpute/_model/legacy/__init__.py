"""What earlier releases stored, and the little arithmetic that only their models need."""
