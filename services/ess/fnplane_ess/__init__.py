"""The encrypted secret store. Users never call it: `api` writes their secrets, and agents fetch them."""
