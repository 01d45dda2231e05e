"""Methods that probe the loss: quasi-Newton, line searches, Sophia and SAM."""
