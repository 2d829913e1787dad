"""What an account can deploy on, and what it uses."""
