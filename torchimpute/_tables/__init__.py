"""Arrays, frames and streams to checked tensors, and back."""
