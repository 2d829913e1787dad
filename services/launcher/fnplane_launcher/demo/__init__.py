"""`fnplane up --demo`: a small function, and the code that deploys and calls it."""
