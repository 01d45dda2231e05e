"""Methods that find their own step size, or need no schedule."""
