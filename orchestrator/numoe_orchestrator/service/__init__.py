"""A model at work. This joins the packages below it, and handles recovery and `apply`."""
