"""Runs sites and whole models, and compares them with the definition."""
