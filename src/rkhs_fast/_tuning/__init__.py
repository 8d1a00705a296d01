"""Every choice that is made from held-out or left-out error."""
