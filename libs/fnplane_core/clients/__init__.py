"""How services call each other: for each, a typed client and the shapes that it shares with the routes."""
