"""Local ridge models that rows share: a mixture, whose one-component case is a Gaussian."""
