"""A job, its arrays from any framework, and the cases made from them."""
