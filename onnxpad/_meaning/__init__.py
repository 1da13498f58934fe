"""What padding means, in NumPy alone. Every other part is held against this one."""
