"""What a direct call needs for a web app to work behind fnplane: its public address, sessions and browsers."""
