"""`fnplane up --demo`: a small function, and a tour that deploys and calls it."""
