"""A user's backward pass: what it differentiates, what is seeded beside it, and who listens."""
