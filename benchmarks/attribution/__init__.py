"""Influence scores: how fast they come, and how well they predict retraining."""
