"""Account records, with their clients, limits and generations. `account_admin` has the routes that change them."""
